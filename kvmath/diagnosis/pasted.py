"""From pasted text to the launch line and the start-up log in it."""

import math
import re
from pathlib import Path
from typing import NamedTuple

from .._core.errors import KvmathError, shown
from ..engines import ENGINES
from ..engines.dialect import Dialect
from ..engines.lines import Line
from ..engines.logs import Log, first_error, numbers, stop_of, uncoloured
from ..engines.secrets import masked
from .scripts import LONGEST_SCRIPT, Found, Script
from .telemetry import Telemetry, read_stats

# What an engine logs only as it starts, and only as it serves.
_STARTING = ("args: {'", "Model loading took", "KV cache memory", "KV cache size", "Engine core initialization failed")
_SERVING = ("Avg generation throughput", "Decode batch", "Prefill batch", "Dumping input data", "EngineDeadError")


class PastedText(NamedTuple):
    engine: str
    version: str | None
    line: Line  # as it was typed, or rebuilt from the log
    log: Log | None
    ready: bool  # whether the log shows the server serving
    error: str | None  # the first before that
    starts: int  # how many launches the text has: of lines the first is read, and of logs the last
    typed: bool
    context_limit: float  # that it sets in place of the model's own, or 0
    variables: dict[str, str]  # of the engine's environment
    notes: tuple[str, ...] = ()
    stats: Telemetry | None = None  # of its last start

    @property
    def dialect(self) -> Dialect:
        return ENGINES[self.engine].dialect

    def running(self, telemetry: Telemetry) -> "PastedText":
        """As a server that started, with the pool that its metrics give if its log gives none."""
        log = self.log or Log(None, {}, {}, {}, None)
        pool = {"tokens_per_rank": tokens} if (tokens := telemetry.figures.get("tokens_per_rank")) else {}
        return self._replace(ready=True, log=log._replace(figures=pool | log.figures))


def _context_limit(script: str) -> float:
    """A variable lifts the limit, YaRN stretches it, and an override of the config states it."""
    if re.search("ALLOW_LONG_MAX_MODEL_LEN|OVERWRITE_LONGER_CONTEXT_LEN", script):
        return math.inf
    plain = script.replace(",", " ")  # `numbers` would take a comma for part of one
    stated = numbers(plain, r"\bmax_position_embeddings\W+#")
    if "yarn" not in script:
        return max(stated, default=0)
    factors, originals = numbers(plain, r"\bfactor\W+#"), numbers(plain, r"original_max_position_embeddings\W+#")
    return max([factors[0] * originals[0], *stated]) if factors and originals else math.inf


def read_pasted(text: str, folder: Path | None = None) -> PastedText:
    script, launches, notes, refusal = masked(uncoloured(text[: 2 * LONGEST_SCRIPT])), list[Found](), list[str](), None
    try:
        found = Script(script, folder)
        launches, notes = found.launches, found.notes
    except KvmathError as problem:  # a log beside it may still say everything
        refusal = KvmathError(masked(str(problem)))
    text = uncoloured(text)
    for engine in sorted(ENGINES, key=lambda name: not (launches and launches[0].engine == name)):
        dialect = ENGINES[engine].dialect
        starts = [start.start() for start in dialect.log_start.finditer(text)]
        log, ready, error = _read_log(dialect, text, starts)
        logged = bool(log.arguments or log.figures or log.stop not in (None, "memory", "serving"))
        own = [launch for launch in launches if launch.engine == engine]
        if (not logged and not own) or (refusal and not log.arguments):
            continue
        line, model = own[0].line if own else None, log.arguments.get(dialect.model_flag)
        if line is not None and model and (len(starts) > 1 or line.settings().get(dialect.model_flag) != model):
            line = None  # it is that of another launch
        # A release may print its version before its arguments, and a report lists what is installed.
        version = dialect.read_log(text[max(0, starts[-1] - 2048) : starts[-1]]).version if starts else None
        installed = re.search(rf"(?im)(?:^|\s){engine}(?: version *: |(?:\[\w+\])?==|: | {{2,}})v?(\d\.\d+)\.", script)
        return PastedText(
            engine=engine,
            version=log.version or version or (own[0].version if own else None) or (installed and installed[1]),
            line=line or dialect.line_of(log.arguments),
            log=log if logged or error or log.stop else None,
            ready=ready,
            error=error and masked(error),
            starts=len(starts) if log.arguments else len(launches),
            typed=line is not None,
            context_limit=0 if log.stop == "context" else _context_limit(script),  # that error names the variables too
            variables=own[0].variables if line else {},
            notes=tuple(notes) if line else (),
            stats=read_stats(text[starts[-1] if starts else 0 :]) if ready else None,
        )
    if re.search(r"\b(?:LLM|Engine|EngineArgs)\(", script) and not refusal:
        raise KvmathError(
            "Python code is not read. Paste the log that it prints, or its arguments as a `vllm serve` or "
            "`sglang serve` line"
        )
    raise refusal or KvmathError(
        f"{shown(script.strip()[:60])} has no launch line and no start-up log of vLLM or SGLang. Paste a `vllm serve` "
        "or `sglang serve` line, the script, manifest or --config file that has it, or the log. Helm values and Python "
        "code are not read, but the log of either is"
    )


def _read_log(dialect: Dialect, text: str, starts: list[int]) -> tuple[Log, bool, str | None]:
    """The last start-up, whether it got to serving, and the error that kept it from that."""
    last = text[starts[-1] :] if starts else text
    started = max(0, *map(last.rfind, _STARTING))  # a ready line before that is another service's
    ready = [at for sign in (dialect.ready, *_SERVING) if (at := last.find(sign, started)) >= 0]
    start_up, serving = (last[: min(ready)], last[min(ready) :]) if ready else (last, "")
    log = dialect.read_log(start_up)
    no_pool = starts and "tokens_per_rank" not in log.figures
    if no_pool and not any(sign in serving for sign in _SERVING) and first_error(serving):  # nor was this one its own
        start_up, serving, log = last, "", dialect.read_log(last)
    sized = max(0, start_up.rfind("KV cache size"), start_up.rfind("max_total_num_tokens"))
    error = None if serving else first_error(start_up[sized:])  # it got past any before that
    if len(starts) == 1 and not (log.stop or error or log.figures.keys() - {"weights"}):
        above = dialect.read_log(text[: starts[0]])  # a report may quote the lines that matter first
        log = log._replace(figures=above.figures | log.figures, stop=above.stop, limit=above.limit)
    if serving:
        ran_out = stop_of(serving, {}) or (log.stop == "memory" and dialect.ready not in serving)
        log = log._replace(stop="serving" if ran_out else None)
    return log, bool(serving), error
