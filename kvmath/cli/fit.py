"""The command that says whether a deployment fits, and what would."""

from typing import Annotated, Any

from typer import Option

from .._core.arguments import whole
from .._core.errors import KvmathError
from .._core.records import call_of
from .._core.tables import Table, tables_of
from ..diagnosis.remedies import Remedies, changes
from ..engines import ENGINES, Engine, engine_of
from ..engines.capacity import capacity
from ..engines.lines import spelled
from ..specs.deployment import DEGREES, LAYOUT, Deployment
from ..specs.view import view_of
from . import flags
from .output import Output

_HEADINGS = {"yes": "It fits{}.", "tight": "It is tight{}: it may not start.", "no": "It does not fit{}."}
_TYPED = (
    "max_num_seqs",
    "max_num_batched_tokens",
    "weight_dtype",
    "kv_dtype",
    "gpu_memory_utilization",
    "mem_fraction_static",
    "redundant_experts",
)


@flags.with_layout
@flags.with_settings
@flags.with_output
def fit(
    model: flags.ModelName,
    hardware: flags.HardwareName,
    context: flags.Context = None,
    engine: Annotated[str | None, Option(help="Give the lines that it will log: vllm, sglang, 'vllm 0.33'.")] = None,
    max_running_requests: Annotated[str | None, Option(help="SGLang's, for all of a server's DP ranks.")] = None,
    chunked_prefill_size: Annotated[str | None, Option(help="Likewise.")] = None,
    plot: flags.PlotFile = None,
    *,
    out: Output,
    layout: dict[str, Any],
    settings: dict[str, Any],
) -> None:
    """Whether a request fits (by default, the model's longest), how many do, and what would if none does."""
    deployment, named = flags.deployment_of(model, hardware, **layout, **settings), engine or _implied_engine(settings)
    chosen, length = engine_of(named), flags.context_or_longest(deployment, None if context == "auto" else context)
    if any(value and name not in chosen.dialect.settings for name, value in settings.items()):
        raise KvmathError("the options mix vLLM's flags with SGLang's; see `kvmath fit --help`")
    totals = {"max_num_seqs": max_running_requests, "max_num_batched_tokens": chunked_prefill_size}
    as_flags = {chosen.dialect.settings[name]: n and whole(name, n) for name, n in totals.items()}
    deployment = deployment.replace(
        max_model_len=whole("--context", length), **chosen.dialect.read(as_flags, view_of(deployment))
    )
    remedies = Remedies(deployment, chosen)
    if context == "auto":
        deployment = remedies.longest_context()

    room = capacity(deployment, engine=chosen.name)
    startup = call_of(room).result.startup
    log = chosen.log(deployment.replace(**room.settings)) if named and not startup.refusal else None
    found = [] if room.verdict == "yes" else remedies.cheapest_first(tight=room.verdict == "tight")
    if plot:
        from ..plot import canvas
        from ..plot import sizes as plots

        others = [fix for fix, _ in found if fix.max_model_len == deployment.max_model_len]
        canvas.save(plots.memory(deployment, *others, context=deployment.max_model_len), plot)

    (table,) = tables_of(result := log or room)  # its `fits` is at the central estimate: print the one verdict for both
    remark = "yes, tight or no, across the range"  # without the settings, which the heading names
    figures = [("fits", row[1], remark) if row[0] == "verdict" else row for row in table.rows if row[0] != "fits"]
    heading = _HEADINGS[str(room.verdict)].format(
        f" with {chosen.flags(startup.view, room.settings)}" if room.settings else ""
    )
    if reason := startup.refusal or startup.late_failure:
        heading = f"It does not start: {reason}." + (" The figures are for memory alone." if startup.refusal else "")
    advice = Table(
        heading + (" What would, with your other options kept:" if found else ""),
        [_row(*fix, deployment, chosen) for fix in found],
        notes=[note for note in table.notes if not (reason and reason in note)],
    )
    data: dict[str, Any] = {"deployment": deployment, "context": deployment.max_model_len}
    if out.as_json:
        data |= room.to_dict() | {"settings": room.settings}
        data["fixes"] = [{"flags": _typed(fix, deployment), "verdict": verdict} for fix, verdict in found]
        data |= {chosen.name.split()[0]: log} if log else {}
    out.show([table._replace(rows=figures, notes=()), advice], data, [result], result.to_rows)


def _implied_engine(settings: dict[str, Any]) -> str | None:
    """The first that has a flag for all that is given, if one of those is not common to all."""
    given = {name for name, value in settings.items() if value or (value is False and name == "prefix_caching")}
    takers = [name for name in ENGINES if given and given <= ENGINES[name].dialect.settings.keys()]
    return takers[0] if 0 < len(takers) < len(ENGINES) else None


def _row(fix: Deployment, verdict: str, before: Deployment, engine: Engine) -> tuple[str, ...]:
    gpus, size = f"{fix.gpus} GPU{'s' if fix.gpus > 1 else ''}", capacity(fix, engine=engine.name).per_request
    return _typed(fix, before), gpus, f"{size} of KV per GPU", "tight" if verdict == "tight" else ""


def _typed(fix: Deployment, before: Deployment) -> str:
    """What differs from `before`, as it would be typed. A layout is given whole."""
    changed = changes(before, fix)
    words = [f"--context {fix.max_model_len}"] if "max_model_len" in changed else []
    words += [f"{spelled(name)} {changed[name]}" for name in _TYPED if name in changed]
    if changed.keys() & set(LAYOUT):
        words += [
            f"--{name} {getattr(fix, name)}"
            for name in (*DEGREES, "replicas")
            if getattr(fix, name) > 1 or name in changed
        ]
        words += ["--ep"] if fix.ep else []
    if tier := getattr(changed.get("kv_placement"), "tier", None):
        words.append(f"--hisparse {tier.name}")
    if "kv_cache_memory" in changed:
        words.append("without --kv-cache-memory")
    return " ".join(words)
