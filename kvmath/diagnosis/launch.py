"""From a pasted line or log to the deployment that it asks for, and back to a line."""

import contextlib
import difflib
import math
import os
import re
from typing import Any

from .._core.errors import KvmathError, shown
from ..engines import Engine, engine_of
from ..engines.checkpoint import PLACEHOLDER, placeholder, quantizes_on_load
from ..engines.dialect import Mistake, count, dtype_of_method
from ..engines.lines import Line, spelled
from ..engines.secrets import MASK
from ..formulas.memory import if_known
from ..specs import catalogue
from ..specs.deployment import LAYOUT, Deployment
from ..specs.hardware import Hardware
from ..specs.huggingface import hub
from ..specs.loading import Source, load_hardware, load_model
from ..specs.model import Model, is_quantized
from ..specs.spec import FieldError
from ..specs.view import view_of
from .pasted import PastedText
from .remedies import changes
from .scripts import Script, listed

# As `nvidia-smi` prints it in a list or a table, `collect_env`, SGLang's `check_env`, or a Kubernetes node's label.
_GPU_NAME = re.compile(
    r"(?m)(?:GPU [\d,]{1,40}: |device_name=|^\d: |^\| {1,4}\d+  |gpu\.product: |gke-accelerator: )"
    r"((?:NVIDIA|AMD|Tesla|nvidia)[ _-][\w -]{2,50}?)(?=_down| ?\(| \d+MiB|  | O(?:n|ff) |(?<!\.)[^\w .-]|\.\s|$)"
)
_HARMLESS_VARIABLE = re.compile(
    r".*(_VISIBLE_DEVICES|LOG|DEBUG|TIMEOUT|_HOST|_IP\b|PORT\b|_KEY|TOKEN\b|USAGE|TRACK|_DIR|_ROOT|_PATH|_HOME|VERSION"
    r"|MULTIPROC|MODELSCOPE|ALLOW_LONG|OVERWRITE_LONGER|IFNAME|DEVICE_ORDER|CAPABILITIES|STATE_LAYOUT|ARCH_LIST).*"
)
_GPU_CHOICE = re.compile(r"""(-e |--env[ =])?(CUDA|HIP|ROCR|NVIDIA)_VISIBLE_DEVICES=\S+ """)
_GPU_LIST = re.compile(r"""(?:_VISIBLE_DEVICES=|--gpus[ =]\W*device=)["']?(\d+(?:,\d+)*)["']* """)
_MAY_BE_UNKNOWN = """node_rank master_addr dist_init_addr data_parallel_address data_parallel_start_rank revision
kv_transfer_config speculative_draft_model_path spec_model lora_paths speculative_config all2all_backend"""
_OTHER_HOSTS = {"nnodes", "data_parallel_size_local", "distributed_executor_backend", "data_parallel_backend"}


class Launch:
    """`notes` says what was guessed or left out. A layout that no engine could run leaves `bad_layout`.

    Every command mends the `mistakes`, and `setup` is as if they were mended.
    """

    def __init__(
        self, pasted: PastedText, model: Model | Source | None, hardware: Hardware, engine: str | None = None
    ) -> None:
        self.pasted, self.notes, dialect = pasted, list(pasted.notes), pasted.dialect
        log = pasted.log
        self.settings = settings = pasted.line.settings() | (log.arguments if log else {})
        settings |= {name: value for name, value in log.resolved.items() if name not in settings} if log else {}
        if log and str(settings.get("max_model_len")) in ("auto", "-1") and "tokens_per_rank" in log.figures:
            settings["max_model_len"] = log.resolved.get("max_model_len")
        self._note_unread()
        if not (log and log.arguments):
            self._refuse_holes()
        settings = {name: value for name, value in settings.items() if value is not ...}
        self.engine, self.mistakes = self._engine(engine).launched_with(settings), list[Mistake]()

        options = dialect.options(pasted.variables | settings)
        context = settings.get(dialect.settings["max_model_len"])
        spec, drafter = self._model(model, options), options.pop("draft_model")
        loaded = bool(pasted.ready or (log and log.figures))  # so it got past the checks of its flags
        context = 0 if str(context) in ("None", "auto", "-1") else count(settings, dialect.settings["max_model_len"])
        if lifted := context if loaded else int(min(context, pasted.context_limit)):
            spec = spec.replace(max_context=max(lifted, spec.max_context or 0))
        if drafter:
            spec = spec.replace(mtp_layers=())
            try:
                options["draft_model"] = None if drafter == "ngram" else self._found(str(drafter))
            except KvmathError as error:
                self.notes.append(f"The draft model is not counted: {error}")

        layout = {name: options.pop(name) for name in (*LAYOUT, "redundant_experts") if name in options}
        deployment = Deployment(spec, hardware, **options)
        self.gpus = layout["tp"] * layout["pp"] * layout["dp"] * layout.get("pcp", 1)
        self.bad_layout = None
        try:
            deployment = deployment.replace(**layout)
        except FieldError as error:
            self.bad_layout = str(error)
        if self.gpus % (nodes := count(settings, "nnodes")):
            self.bad_layout = f"--nnodes {nodes} does not divide its {self.gpus} GPUs"
        view, usual = view_of(deployment), self.engine.with_defaults(deployment)
        moved = if_known(lambda: dialect.moved_defaults(settings, self.engine.default_limits(view))) or {}
        if "gpu_memory_utilization" in moved:  # older releases default to less still
            moved["gpu_memory_utilization"] = min(moved["gpu_memory_utilization"], usual.gpu_memory_utilization)
        self.setup = usual.replace(**moved | dialect.read(settings, view))
        self.mistakes += dialect.mistakes(settings, self.setup)
        self._check_hosts(hardware.gpus_per_node or 8)
        self._casts = not loaded and "fp8" not in str(settings.get(dialect.model_flag)).lower()
        if not self.bad_layout and self.needs_fp8_checkpoint(self.setup):
            cause = "--quantization fp8 loads the 16-bit weights whole before it casts them, and they do not fit"
            self.mistakes.append(Mistake(cause, "", {}))  # each fix has its own way round that
        if loaded:
            self.mistakes.clear()

    def needs_fp8_checkpoint(self, setup: Deployment) -> bool:
        """In place of the line's own, which may be one already."""
        casts = self._casts or setup.weight_dtype != self.setup.weight_dtype
        return casts and self.engine.needs_fp8_checkpoint(view_of(setup))

    def _refuse_holes(self) -> None:
        """A variable that the text does not set, or a template's `{name}`, where the answer needs the value."""
        dialect = self.pasted.dialect
        needed = {*dialect.names} - {dialect.model_flag, *_MAY_BE_UNKNOWN.split()}
        for flag in {flag.name: flag for flag in self.pasted.line.flags}.values():
            if flag.name in needed and (not flag.known or re.fullmatch(r"\{\{.*|\{[\w.]+\}", str(flag.value))):
                problem = "the text does not say what that comes to; put the value in, or paste the start-up log"
                raise KvmathError(f"{flag.text[:200]}: {problem}")

    def _check_hosts(self, gpus_per_node: int) -> None:
        if any(self.settings.get(name) not in (None, "mp", "1") for name in _OTHER_HOSTS):
            return
        if self.gpus > gpus_per_node:
            self.notes.append(f"The line has no --nnodes, so this takes one host with all {self.gpus} GPUs.")
        if self.gpus > (visible := self._visible_gpus):
            self.mistakes.append(
                Mistake(f"It needs {self.gpus} GPUs, and is shown {visible}", "all the GPUs shown", {})
            )

    @property
    def _visible_gpus(self) -> float:
        listed = _GPU_LIST.search(self.pasted.line.program)
        return listed[1].count(",") + 1 if listed else math.inf

    def _engine(self, given: str | None) -> Engine:
        name, version = self.pasted.engine, self.pasted.version
        if given is not None:
            if not (engine := engine_of(given)).name.startswith(name):
                raise KvmathError(f"engine: is {shown(given)}, but the text is {name}'s")
            return engine
        if version is None and "enable_dp_attention" in self.settings:
            version = "0.5"
            self.notes.append("SGLang 1.0 has --attn-dp-size in place of --enable-dp-attention, so this takes 0.5.")
        try:
            engine = engine_of(f"{name} {version or ''}")
        except KvmathError:
            engine = engine_of(name if version in ("0.0", "0.1") else f"{name} {self.pasted.dialect.oldest}")
            self.notes.append(f"The rules of release {version} are not known, so this takes those of {engine.name}.")
        if version is None:
            self.notes.append(f"The text names no release, so this takes {engine.name}; `engine` names another.")
        return engine

    def _model(self, given: Model | Source | None, options: dict[str, Any]) -> Model:
        """A checkpoint that is quantised already keeps its own format, whatever kernel the line names."""
        named = self.settings.get(self.pasted.dialect.model_flag)
        if given is None and not (named and isinstance(named, str)):
            raise KvmathError("the text names no model; give one with `model`")
        other = PLACEHOLDER.fullmatch(str(named))
        if given is None:
            model = self._at_revision(str(named)) or self._found(other[2] if other else str(named))
        else:
            model = load_model(given)
        method = self.settings.get("quantization")
        if other or is_quantized(model):
            options["weight_dtype"] = (other and other[1]) or "auto"
        elif method and not dtype_of_method(str(method)):
            self.notes.append(f"--quantization {method} is not modelled; give the quantised checkpoint as `model`.")
        elif method and options["weight_dtype"] == "int4":
            if given is None and named == model.checkpoint and method != "bitsandbytes":  # which quantises as it loads
                flags = {"quantization": None, self.pasted.dialect.model_flag: placeholder("int4", str(named))}
                cause = f"--quantization {method} needs a checkpoint that is quantised already"
                self.mistakes.append(Mistake(cause, "int4 weights", flags))
            else:
                self.notes.append(f"{model.name} is not quantised; this takes a checkpoint of it with int4 weights.")
        chosen = str(self.settings.get("dtype")).removeprefix("torch.")
        if chosen in ("None", "auto") or options["weight_dtype"] == "fp32":
            return model
        return model.replace(dtype=chosen, checkpoint=model.checkpoint)

    def _at_revision(self, name: str) -> Model | None:
        revision = self.settings.get("revision")
        if revision in (None, "main") or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or os.path.exists(name):
            return None
        with contextlib.suppress(KvmathError):
            return hub.read_from_hub(name, str(revision))
        self.notes.append(f"--revision {shown(revision)} could not be read from the hub, so this takes `main`.")
        return None

    def _found(self, name: str) -> Model:
        """By its path, in the catalogue, or on the hub. A path from another machine may still tell the model."""
        if "$" in name:
            raise KvmathError(f"the model is {shown(name)}, a variable that the text does not set; give `model`")
        if os.path.exists(os.path.expanduser(name)):
            return load_model(name)
        if cached := re.search(r"models--([\w.-]+?)--([\w.-]+)", name):
            return load_model(f"{cached[1]}/{cached[2]}")
        parts = re.split(r"[/\\]+", name.rstrip("/\\"))
        if len(parts) == 2 and parts[0] not in ("", ".", "..", "~", "models", "model"):
            return load_model(name)
        if len(parts) == 1 and (catalogue.find("model", name) or not _hub_id_ending(name)):
            return load_model(name)
        folder = parts[-1]
        whole = "/".join(parts[-2:]), re.sub("--|_", "/", folder, count=1), folder, _hub_id_ending(folder)
        for guess in *whole, re.sub(r"(?i)-(instruct|it|chat)$", "", folder):
            if guess and catalogue.find("model", guess):
                self.notes.append(f"{name} is not on this machine; by its name, this takes the catalogue's {guess}.")
                return load_model(guess)
        raise KvmathError(f"the model {shown(name)} is not on this machine; give its config.json or hub id as `model`")

    def _note_unread(self) -> None:
        pasted, dialect = self.pasted, self.pasted.dialect
        names = set(dialect.names)
        given = {f"no_{name}" if value is False else name for name, value in self.settings.items() if value is not None}
        unread = sorted(name for name in given if name.removeprefix("no_") not in names)
        unread = [name for name in unread if not dialect.is_harmless(name.removeprefix("no_"))]
        known = {name: value for name, value in self.settings.items() if value is not ...}
        flags = [spelled(name) for name in (*unread, *dialect.passed_over(known))]
        if every := flags + [name for name in pasted.variables if not _HARMLESS_VARIABLE.fullmatch(name)]:
            self.notes.append(f"These may bear on memory or speed, and are not modelled: {listed(every, 100)}.")
        for name in unread[:100] if pasted.typed else ():
            for near in difflib.get_close_matches(name[:80], dialect.names, n=1, cutoff=0.88):
                self.notes.append(f"{spelled(name)} was not read; is it {spelled(near)}?")
        if stray := [flag.text for flag in pasted.line.flags if not flag.name]:
            self.notes.append(f"These words were not understood, and any flags in them are left out: {listed(stray)}.")
        if unset := [flag.text for flag in pasted.line.flags if not flag.known and flag.name in names]:
            self.notes.append(f"The text does not say what these come to: {listed(unset)}.")
        if MASK in str(pasted.line):
            self.notes.append(f"Keys and tokens are not repeated; put your own for {MASK}.")
        if pasted.starts > 1:
            self.notes.append(
                f"The text has {pasted.starts:,} launches; this is the {'first' if pasted.typed else 'last'}."
            )

    def command(self, setup: Deployment) -> str:
        """The user's own line, with what `setup` changes. The engine spells the deployment's part of that."""
        dialect, line, changed = self.pasted.dialect, self.pasted.line, changes(self.setup, setup)
        for mistake in self.mistakes:
            flags = dict(mistake.flags)
            other_model = flags.pop(dialect.model_flag, None)
            line = (dialect.loading(line, other_model) if other_model else line).edited(flags)
        old, new = self._own_line(self.setup), self._own_line(setup)
        before, after = old.settings(), new.settings()
        names = {name for name in before | after if before.get(name) != after.get(name)}
        names.discard(dialect.model_flag)
        if self.bad_layout or changed.keys() & set(LAYOUT):
            names |= set(dialect.layout.split())
        if "weight_dtype" in changed:
            names.add("quantization")
        line = line.replacing(names, [flag for flag in new.flags if flag.name in names])

        named = str(self.settings.get(dialect.model_flag) or before[dialect.model_flag])
        other_format = changed.get("weight_dtype", "auto") != "auto" and not quantizes_on_load(view_of(setup))
        if other_format or self.needs_fp8_checkpoint(setup):
            line = dialect.loading(line, placeholder(setup.weight_dtype, PLACEHOLDER.sub(r"\2", named)))
        elif not line.settings().get(dialect.model_flag):
            line = dialect.loading(line, named)
        if setup.gpus > min(self.gpus, self._visible_gpus):
            line = line._replace(program=re.sub(r"--gpus[ =]\S+", "--gpus all", _GPU_CHOICE.sub("", line.program)))
        return str(line)

    def _own_line(self, setup: Deployment) -> Line:
        return Script(self.engine.command(view_of(setup))).launches[0].line


def _hub_id_ending(name: str) -> str | None:
    """The catalogue's hub id that has this name after its owner's."""
    pattern = re.compile(rf"(?im)[ \[]([\w.-]+/{re.escape(name)})(?:$|[,\]])")
    found = (pattern.search(path.read_text(encoding="utf-8")) for path in catalogue.entries("model").values())
    return next((match[1] for match in found if match and catalogue.find("model", match[1])), None)


def hardware_of(given: Hardware | Source | None, text: str) -> Hardware:
    """The GPU that was given, or that the text names, as `nvidia-smi -L` or `collect_env` would."""
    names: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if given is None:
        names = sorted({name.replace("_", " ") for name in _GPU_NAME.findall(text[: 2**20])})
    elif isinstance(given, str) and not os.path.exists(given):
        names = re.split(" *[,+] *", given)
    if not names:
        raise KvmathError("the text does not name its GPU; give one with `hardware`, such as h100")
    if len(set(map(str, names))) > 1:
        raise KvmathError(f"unlike GPUs are not modelled: {shown(names)}; give the smallest as `hardware`")
    return load_hardware(names[0])
