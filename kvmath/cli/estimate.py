"""The command that estimates a closed loop."""

from typing import Annotated, Any

from typer import Option

from .._core.arguments import real
from ..serving import estimate as estimating
from . import flags
from .flags import HardwareName, ModelName, with_layout, with_output
from .output import Output
from .servers import Prefill, servers_of
from .sweeps import swept


@with_layout
@flags.with_settings
@with_output
def estimate(
    model: ModelName,
    hardware: HardwareName,
    input_tokens: flags.InputTokens,
    output_tokens: flags.OutputTokens,
    concurrency: flags.Batch = "1",
    requests: Annotated[str | None, Option(help="All that a benchmark sends. Default: ten for each client.")] = None,
    prefix_hit: flags.PrefixHit = "0",
    acceptance_length: flags.Acceptance = None,
    calibration: flags.CalibrationFile = None,
    engine: flags.EngineName = None,
    prefill: Prefill = None,
    *,
    out: Output,
    layout: dict[str, Any],
    settings: dict[str, Any],
) -> None:
    """Calibrated TPOT, TTFT and throughput, beside their floors."""
    deployment = servers_of(flags.deployment_of(model, hardware, **settings, **layout), prefill)
    result = estimating.estimate(
        deployment,
        **swept(input_tokens=input_tokens, output_tokens=output_tokens, concurrency=concurrency, requests=requests),
        prefix_hit=real("--prefix-hit", prefix_hit),
        acceptance_length=acceptance_length,
        calibration=calibration,
        engine=engine,
    )
    out.show([result], {"deployment": deployment, **result.to_dict()}, [result], result.to_rows)
