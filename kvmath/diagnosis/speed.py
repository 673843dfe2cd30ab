"""Why a running server is as slow as it is, and the single changes that would speed it up."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._core.errors import KvmathError
from .._core.tables import Table
from .._core.terms import plain
from .._core.units import Quantity, measured
from ..engines.lines import spelled
from ..engines.startup import Startup
from ..planning.layouts import layouts_of, replicated
from ..serving.estimate import Estimate, estimate
from ..specs.deployment import Deployment
from ..specs.view import view_of
from .findings import Findings
from .launch import Launch
from .remedies import narrower_weights, on_one_gpu, shares_of
from .telemetry import Telemetry

_COUNTS = ("running", "waiting", "preemptions", "input_tokens", "output_tokens")
_FULL = 0.9  # of a limit; requests come and go, so a full server is seldom seen exactly at it
_SHORT = 0.75  # of the requests that should be running
_LEAST_GAIN, _MOST_LAYOUTS = 1.03, 2
_LIMITS = {
    "max_num_seqs": "Requests wait because {flag} lets only {slots:,} run at once.",
    "kv_cache": "Requests wait because the KV cache is full.",
    "prefill": "Prefill takes most of the GPUs' time.",
    "queue": "Requests wait though there is room for them: prefill does not keep up, or they came in a burst.",
    "decode": "No queue holds it back, and decode takes most of the GPUs' time.",
}


class Speedup(NamedTuple):
    """One change, in words and as a whole command, with estimates at the same clients.

    `gain` is its throughput over today's, and `tpot` the measured TPOT moved in the estimate's proportion.
    """

    change: str
    command: str
    gain: float
    tpot: Quantity


def observed(telemetry: Telemetry) -> dict[str, Quantity | float]:
    figures = telemetry.figures
    found: dict[str, Quantity | float] = {name: round(figures[name]) for name in _COUNTS if name in figures}
    found |= {name: figures[name] for name in ("kv_usage", "hit_rate") if name in figures}
    return found | {name: measured(figures[name], "s") for name in ("ttft", "tpot") if name in figures}


class Speed:
    """`expected` and `limit` are None where the telemetry does not tell the load."""

    def __init__(self, launch: Launch, findings: Findings, telemetry: Telemetry) -> None:
        self._launch, self._findings, self._seen, self._setup = launch, findings, telemetry.figures, launch.setup
        self.notes = list(telemetry.notes)
        self.expected: Estimate | None = None
        self.limit: str | None = None
        self.summary = "The speed cannot be estimated for a server that kvmath takes the engine to refuse."
        if (startup := findings.startup) is None:
            return
        self._slots = int(plain(startup.limits.requests)) * self._setup.dp
        self._load = self._load_of(startup)
        if self._load:
            self.expected = self._estimate(self._setup)
        why = self._limit()
        self.limit = "prefill" if why == "queue" else why
        flag = spelled(launch.pasted.dialect.settings["max_num_seqs"])
        self.summary = f"{_LIMITS.get(why or '', '').format(flag=flag, slots=self._slots)} {self._pace()}".strip()

    def _load_of(self, startup: Startup) -> dict[str, Any]:
        """The arguments of `estimate`."""
        seen, setup = self._seen, self._setup
        load: dict[str, Any] = {"prefix_hit": min(max(seen.get("hit_rate", 0), 0), 0.99)}
        if setup.draft_tokens and seen.get("acceptance_length", 0) >= 1:
            load["acceptance_length"] = min(seen["acceptance_length"], 1 + setup.draft_tokens)
        clients = seen.get("clients") or seen.get("running", 0) + seen.get("waiting", 0)
        if not clients and "per_step" in seen:
            clients = seen["per_step"] / load.get("acceptance_length", 1) * setup.dp
            self.notes.append(f"It was idle at that moment, so this takes its mean batch of {clients:,.1f} requests.")
        elif not clients:
            self.notes.append("It was idle at that moment, so this takes one client. Take a page under load.")
        self._load_is_known = bool(clients)

        # A log has no lengths. But the mean context is input + output / 2, and the running requests' part of the pool.
        prompt, output = seen.get("input_tokens"), seen.get("output_tokens")
        pool = seen.get("kv_usage", 0) * plain(startup.tokens_per_rank) * setup.dp
        context = min(seen.get("context") or pool / max(seen.get("running", 1), 1), setup.max_model_len or math.inf)
        if not output and context >= 1 and (prompt or "input_per_output" in seen):
            output = 2 * (context - prompt) if prompt else context / (seen["input_per_output"] + 0.5)
            output = max(output, 0.01 * context, 1)
            prompt = prompt or max(context - output / 2, 1)
            self.notes.append(f"From the KV in use, this takes {prompt:,.0f} tokens in and {output:,.0f} out.")
        if not (prompt and output):
            return {}
        counts = {"input_tokens": prompt, "output_tokens": output, "concurrency": clients}
        return load | {name: min(max(round(count), 1), 10**7) for name, count in counts.items()}

    def _estimate(self, setup: Deployment, **load: Any) -> Estimate:
        return estimate(self._findings.on_logged_pool(setup), **self._load | load, engine=self._launch.engine.name)

    def _limit(self) -> str | None:
        seen, expected = self._seen, self.expected
        if "running" in seen:
            running, waiting, usage = seen["running"], seen.get("waiting", 0), seen.get("kv_usage", 0)
            is_full = usage * (1 + self._setup.dp / max(running, 1)) >= _FULL  # with one request more
        elif expected:  # a benchmark sees only the outside
            running, waiting = int(expected.running), self._load["concurrency"] - int(expected.running)
            is_full = not expected.fits
        else:
            return None
        if waiting >= max(1, (1 - _FULL) * running) or (is_full and seen.get("preemptions")):
            if running >= self._slots or (running >= _FULL * self._slots and not is_full):
                return "max_num_seqs"
            return "kv_cache" if is_full else "queue"
        if not expected:
            return None
        without_prefill = self._estimate(self._setup, prefix_hit=0.99)
        return "prefill" if without_prefill.throughput > 2 * expected.throughput else "decode"

    def _pace(self) -> str:
        """Whether its steps and its first tokens are as fast as they should be."""
        if not self.expected:
            return "No request has finished, or its lengths are not given, so its speed cannot be estimated."
        if not self._seen.get("tpot"):
            return "No TPOT was measured."
        running = round(self._seen.get("running", 0))
        usual = self._estimate(self._setup, concurrency=running) if running else self.expected
        tpot = measured(self._seen["tpot"], "s")
        times = f"TPOT is {self._seen['tpot'] / usual.tpot.to('s').magnitude:.1f} times the estimate for its batch"
        if tpot < usual.tpot_floor:
            return f"{times}, and under the floor: check the model and the GPU, and that the load was steady."
        if tpot < usual.tpot_low:
            return f"{times}, which is faster than most such servers."
        if tpot > usual.tpot_high and self._setup.enforce_eager:
            return f"{times}. The likely cause is that it runs without CUDA graphs."
        if tpot > usual.tpot_high and not self._load_is_known:
            return f"{times}, but its load is not known."
        if tpot > usual.tpot_high:
            return (
                f"{times}, and kvmath cannot explain that. Look at any flags that are not modelled, other processes "
                "on the GPUs or the CPU, the GPUs' clocks and links, and whether the load was steady."
            )
        if (ttft := measured(self._seen.get("ttft", 0), "s")) > self.expected.ttft_high:
            return (
                f"TPOT is as it should be, but kvmath cannot explain a TTFT of {ttft} at this load. "
                "Look at bursts of requests, the warm-up, and the time that tokenising or images take."
            )
        if self._seen.get("waiting") and running < _SHORT * self.expected.running:
            return f"TPOT is as it should be, but kvmath cannot explain why only {running:,} run."
        if self.limit in ("max_num_seqs", "kv_cache"):
            return "Those that run are as fast as they should be."
        return "It is as fast as it should be for this load."

    def speedups(self) -> Iterator[tuple[Deployment, float, Quantity]]:
        """Flags, then fewer bits, then layouts on the same GPUs, each kind by its gain."""
        if not (now := self.expected):
            return
        measured_tpot = self._seen.get("tpot")
        slowness = measured_tpot / now.tpot.to("s").magnitude if measured_tpot and self._load_is_known else 1
        starts = (
            ("yes",) if self._findings.predicted and self._findings.predicted.verdict == "yes" else ("yes", "tight")
        )

        def tried(variants: list[Deployment]) -> Iterator[tuple[Deployment, float, Quantity]]:
            """The first that starts."""
            for setup in variants:
                with contextlib.suppress(KvmathError):
                    if self._findings.verdict(setup) in starts:
                        then, graphs = self._estimate(setup), setup.enforce_eager != self._setup.enforce_eager
                        mended = max(slowness, 1) if graphs else 1  # all that is slower than the estimate
                        gain = float(then.throughput.magnitude / now.throughput.magnitude) * mended
                        yield setup, gain, then.tpot * (slowness / mended)
                        return

        for kind, most in (self._flags(), None), (self._fewer_bits(), None), (self._layouts(), _MOST_LAYOUTS):
            found = [change for variants in kind for change in tried(variants) if change[1] >= _LEAST_GAIN]
            yield from sorted(found, key=lambda change: -change[1])[:most]

    def _flags(self) -> Iterator[list[Deployment]]:
        """Each from its strongest form to its mildest."""
        setup, startup, field = self._setup, self._findings.startup, self._launch.engine.memory_share
        assert startup
        tokens, requests = (int(plain(limit)) for limit in startup.limits)
        wanted = math.ceil(self._load["concurrency"] / setup.dp)
        sizes = (1 << power for power in range(min((wanted - 1).bit_length(), 12), 0, -1))
        yield [setup.replace(max_num_seqs=size) for size in sizes if requests < size <= tokens]
        yield [setup.replace(max_num_batched_tokens=size) for size in (16384, 8192, 4096) if size > tokens]
        share = getattr(setup, field) or getattr(startup, field, 0)
        yield [
            setup.replace(**{field: larger}) for larger in shares_of(setup, self._launch.engine)[::-1] if larger > share
        ]
        for name, off in ("enforce_eager", False), ("kv_cache_memory", None), ("weight_offload", None):
            yield [setup.replace(**{name: off})] if getattr(setup, name) else []

    def _fewer_bits(self) -> Iterator[list[Deployment]]:
        if plain(view_of(self._setup).kv.width) > 1:
            yield [self._setup.replace(kv_dtype="fp8")]
        yield from ([self._setup.replace(weight_dtype=dtype)] for dtype in narrower_weights(self._setup))

    def _layouts(self) -> Iterator[list[Deployment]]:
        """Those that one command starts."""
        setup, gpus = self._setup, self._setup.gpus
        base = view_of(on_one_gpu(setup))
        for server in layouts_of(base, gpus, None):
            if server.gpus == gpus:
                yield [server.deployment]
            elif gpus % server.gpus == 0 and not server.experts and gpus <= server.gpus_per_host:
                yield [replicated(server, gpus // server.gpus)]


def side_by_side(seen: dict[str, Quantity | float], expected: Estimate | None, title: str) -> Table:
    ours: dict[str, tuple[object, object]] = {}
    if expected:
        ours = {
            "running": (expected.running, None),
            "ttft": ("{} ({} to {})".format(expected.ttft_loaded, *expected.ttft_range), expected.ttft_floor),
            "tpot": ("{} ({} to {})".format(expected.tpot, *expected.tpot_range), expected.tpot_floor),
        }
    rows = [(name, seen.get(name), *ours.get(name, (None, None))) for name in seen | ours]
    return Table(title, rows, ["", "measured", "estimate", "floor"])
