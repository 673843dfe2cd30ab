# The public API. `__init__.py` reads this file to know where each name lives.
from . import plot
from ._core.checks import matches, solve
from ._core.errors import KvmathError
from ._core.side_by_side import Comparison, compare
from ._core.units import Quantity
from .diagnosis.diagnose import Diagnosis, Fix, diagnose
from .diagnosis.speed import Speedup
from .engines.capacity import Capacity, capacity
from .engines.sglang.startup import SglangStartup, sglang_startup
from .engines.vllm.startup import VllmStartup, vllm_startup
from .formulas.collectives import collective
from .formulas.cost import token_cost, token_energy
from .formulas.floors import Step, decode, prefill
from .formulas.hierarchy.lookups import lookup_floor
from .formulas.hierarchy.on_chip import BenchmarkCheck, check_benchmark, residency
from .formulas.hierarchy.pim import PimAttention, pim_attention
from .formulas.hierarchy.sm import AttentionTile, Occupancy, attention_tile, occupancy
from .formulas.hierarchy.tiers import Restore, kv_transfer, restore
from .formulas.kv_cache import KvCache, kv_bytes_per_token, kv_cache, kv_shard
from .formulas.pcp import PcpImbalance, crossover, pcp_imbalance
from .formulas.records import Op
from .formulas.roofline import bandwidth_floor, matmul, ridge_point, roofline, token_rate
from .formulas.sensitivity import sensitivity
from .formulas.weights import weight_bytes
from .measurements.calibrate import calibrate
from .measurements.runs import load_runs
from .measurements.session_files import load_sessions
from .measurements.trace_files import load_trace
from .planning.fleet import Fleet, FleetOption, fleet
from .planning.options import Option
from .planning.plan import Plan, plan
from .serving.estimate import Estimate, estimate
from .serving.forecast import Forecast, forecast
from .serving.replay import Replay, replay
from .serving.trace import Trace
from .serving.workloads import Lognormal, Sessions, Traffic
from .specs.calibration import Calibration, load_calibration
from .specs.deployment import Deployment, Disaggregated
from .specs.hardware import Hardware
from .specs.loading import load_hardware, load_model, load_tier
from .specs.lora import Lora
from .specs.model import Model
from .specs.placement import HiSparse, Pim
from .specs.tier import Tier
from .specs.transformer import transformer

__version__: str

__all__ = [
    "AttentionTile",
    "BenchmarkCheck",
    "Calibration",
    "Capacity",
    "Comparison",
    "Deployment",
    "Diagnosis",
    "Disaggregated",
    "Estimate",
    "Fix",
    "Fleet",
    "FleetOption",
    "Forecast",
    "Hardware",
    "HiSparse",
    "KvCache",
    "KvmathError",
    "Lognormal",
    "Lora",
    "Model",
    "Occupancy",
    "Op",
    "Option",
    "PcpImbalance",
    "Pim",
    "PimAttention",
    "Plan",
    "Quantity",
    "Replay",
    "Restore",
    "Sessions",
    "SglangStartup",
    "Speedup",
    "Step",
    "Tier",
    "Trace",
    "Traffic",
    "VllmStartup",
    "attention_tile",
    "bandwidth_floor",
    "calibrate",
    "capacity",
    "check_benchmark",
    "collective",
    "compare",
    "crossover",
    "decode",
    "diagnose",
    "estimate",
    "fleet",
    "forecast",
    "kv_bytes_per_token",
    "kv_cache",
    "kv_shard",
    "kv_transfer",
    "load_calibration",
    "load_hardware",
    "load_model",
    "load_runs",
    "load_sessions",
    "load_tier",
    "load_trace",
    "lookup_floor",
    "matches",
    "matmul",
    "occupancy",
    "pcp_imbalance",
    "pim_attention",
    "plan",
    "plot",
    "prefill",
    "replay",
    "residency",
    "restore",
    "ridge_point",
    "roofline",
    "sensitivity",
    "sglang_startup",
    "solve",
    "token_cost",
    "token_energy",
    "token_rate",
    "transformer",
    "vllm_startup",
    "weight_bytes",
]
