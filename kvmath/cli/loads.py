"""The options that describe a load: a rate, sessions or a trace."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from .._core.arguments import naming
from .._core.errors import KvmathError
from ..measurements.session_files import load_sessions
from ..measurements.trace_files import load_trace
from ..serving.question import Load
from ..serving.workloads import Lognormal, Sessions, Traffic
from .flags import with_options
from .sweeps import items

_Text = str | None


def _loads(
    rate: Annotated[_Text, Option(help="Requests that arrive: 12/s, 720/min. 4/s,8/s is a sweep.")] = None,
    input_tokens: Annotated[_Text, Option(help="Tokens in a prompt: 2K, or a median and a p90: 1500:4000.")] = None,
    output_tokens: Annotated[_Text, Option(help="Tokens in a reply, likewise.")] = None,
    prefix_hit: Annotated[_Text, Option(help="The share of each prompt that is already cached.")] = None,
    arrivals: Annotated[_Text, Option(help="poisson (the default) or even.")] = None,
    sessions: Annotated[_Text, Option(help="Agents or chats, in place of a rate. 8,16,32 is a sweep.")] = None,
    context: Annotated[_Text, Option(help="Tokens of a session's earlier turns, which a cache may hold.")] = None,
    new_tokens: Annotated[_Text, Option(help="Tokens that a turn adds to them.")] = None,
    pause: Annotated[_Text, Option(help="Between an answer and the next turn: 8s. Of a file, its limit.")] = None,
    workload: Annotated[_Text, Option(help="What the sessions do: agentx-142k, or a YAML file.")] = None,
    trace: Annotated[Path | None, Option(help="Recorded requests; with --sessions, their conversations.")] = None,
) -> list[Load]:
    given = {name for name, value in locals().items() if value is not None}

    def check(*needed: str, optional: tuple[str, ...] = ()) -> None:
        def listed(names: Any) -> str:
            return " and ".join(f"--{name.replace('_', '-')}" for name in names)

        if missing := [name for name in needed if name not in given]:
            raise KvmathError(f"{listed(needed[:1])} needs {listed(missing)}")
        if extra := sorted(given - {*needed, *optional}):
            raise KvmathError(f"{listed(needed[:1])} does not go with {listed(extra)}")

    if workload:
        check("workload", "sessions", optional=("pause",))
        return [load_sessions(workload, count=count, pause_cap=pause) for count in items(sessions or "")]
    if trace and sessions:
        check("trace", "sessions", optional=("pause",))
        recorded = load_trace(trace)
        return [recorded.sessions(count=count, max_pause=pause) for count in items(sessions)]
    if trace:
        check("trace")
        return [load_trace(trace)]
    if sessions:
        check("sessions", "context", "new_tokens", "output_tokens", "pause")
        turn = {"context": context, "pause": pause, "new_tokens": _lengths("--new-tokens", new_tokens)}
        turn["output_tokens"] = _lengths("--output-tokens", output_tokens)
        return [Sessions(count=count, **turn) for count in items(sessions)]
    if not rate:
        raise KvmathError("give --rate, --sessions or --trace")
    check("rate", "input_tokens", "output_tokens", optional=("prefix_hit", "arrivals"))
    lengths = {
        "input_tokens": _lengths("--input-tokens", input_tokens),
        "output_tokens": _lengths("--output-tokens", output_tokens),
    }
    rates = items(rate)
    return [Traffic(rate=each, prefix_hit=prefix_hit or 0, arrivals=arrivals or "poisson", **lengths) for each in rates]


def _lengths(flag: str, text: _Text) -> Lognormal | _Text:
    median, colon, p90 = (text or "").partition(":")
    with naming(flag):
        return Lognormal(median=median, p90=p90) if colon else text


with_loads = with_options("loads", _loads)
