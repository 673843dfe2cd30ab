"""vLLM's rules."""

import math
from collections.abc import Iterator

from ..._core.dimensions import Tokens
from ..._core.errors import one_of
from ..._core.terms import plain
from ...specs.deployment import Deployment
from ...specs.view import EngineArgs, View, view_of
from ..dialect import Settings
from ..engine import Engine
from ..log import StartupLog
from ..startup import BatchLimits, Role
from . import backends, command, overhead, pairing, support
from .experts import ALL_TO_ALL, HIGH_THROUGHPUT, LOW_LATENCY, LOW_LATENCY_TOKENS
from .reading import DIALECT
from .startup import PagedStartup, vllm_startup
from .versions import NEWEST, rules_of


class Vllm(Engine):
    dialect = DIALECT

    def __init__(self, version: str | None, all2all_backend: str | None = None) -> None:
        self._backend = None if all2all_backend is None else one_of("all2all_backend", all2all_backend, ALL_TO_ALL)
        self.rules = rules_of(version)
        self.name, self.title = f"vllm {self.rules.release}", f"vLLM {self.rules.release}"
        self.is_newer = self.rules.minor > NEWEST
        self.schedules_ahead = self.rules.schedules_ahead

    def launched_with(self, settings: Settings) -> Engine:
        backend = settings.get("all2all_backend")
        return Vllm(self.rules.release, backend) if backend in ALL_TO_ALL else self

    def all_to_all(self, view: View) -> str | None:
        """The kernels of DeepEP that pass tokens between its ranks, if any do."""
        chosen = self._backend in (HIGH_THROUGHPUT, LOW_LATENCY)
        return self._backend if chosen and view.ep and view.untraced().shares_experts else None

    def as_served(self, view: View) -> View:
        return backends.as_served(view, self.rules)

    def with_defaults(self, deployment: Deployment) -> Deployment:
        share, length = self.rules.default_utilization, deployment.model.max_context
        return deployment.replace(gpu_memory_utilization=share, max_model_len=length)

    def default_limits(self, view: View) -> BatchLimits:
        if self.all_to_all(view) == LOW_LATENCY and self.rules.minor >= 20:
            return BatchLimits(LOW_LATENCY_TOKENS, LOW_LATENCY_TOKENS)
        return overhead.batch_limits(view.gpu, self.rules)

    def startup(self, view: View, args: EngineArgs, context: Tokens) -> PagedStartup:
        return PagedStartup(self, view, args, context)

    def log(self, deployment: Deployment) -> StartupLog:
        view = view_of(deployment)
        caching = self.startup(view, view.args, 1).prefix_caching
        return vllm_startup(
            deployment, version=self.rules.release, prefix_caching=caching, all2all_backend=self._backend
        )

    def command(self, view: View, role: Role | None = None) -> str:
        return command.serve_command(view, self.rules, role)

    def command_notes(self, view: View, role: Role | None = None) -> Iterator[str]:
        return command.command_notes(view, self.rules, role)

    def largest_share(self, view: View) -> float:
        """Its share is of all the memory, where SGLang's is of what is free."""
        gpu = view.untraced().gpu
        left = 1 if gpu.system_memory is None else plain(1 - gpu.system_memory / gpu.memory)
        return min(max(math.floor(100 * left), 1) / 100, super().largest_share(view))

    def memory_notes(self, view: View) -> Iterator[str]:
        if view.shares_experts and view.kv_cache_memory is None and not self.all_to_all(view):
            yield (
                f"By default vLLM buffers the whole batches of all {view.ranks} DP ranks on every GPU. A smaller "
                "--max-num-batched-tokens frees that in proportion."
            )

    def refusal(self, view: View) -> str | None:
        return support.refusal(view, self.rules)

    def role_refusal(self, view: View, role: Role) -> str | None:
        return pairing.role_refusal(view, self.rules, role)

    def pairing_refusal(self, prefill: View, decode: View) -> str | None:
        return pairing.pairing_refusal(prefill, decode, self.rules)
