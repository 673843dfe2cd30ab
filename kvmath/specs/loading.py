"""Turn a name, a path, a mapping or a hub id into a spec."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

from .._core.errors import KvmathError, shown, suggestion
from . import catalogue
from .files import Document, read_yaml
from .hardware import Hardware
from .model import Model
from .spec import Documented, FieldError, figure_names
from .storage import without_schema
from .tier import PimStack, Tier

Source: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]
Loaded = TypeVar("Loaded", bound=Documented)

_LONGEST_CHAIN = 8  # of specs that extend one another
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(:\w+)?")  # llama.cpp adds the block type
_CHECKPOINT_SUFFIXES = (".json", ".gguf")
_SUFFIXES = (".yaml", ".yml", *_CHECKPOINT_SUFFIXES)


def load_model(source: Model | Source) -> Model:
    """A model from a catalogue name, a YAML spec, a `config.json` or its folder, a config dict or a hub id.

    Only an `org/name` that is neither a local path nor in the catalogue uses the network, and no weights are fetched.

    >>> load_model("Llama 3.1 8B").parameters
    8030261248
    """
    if isinstance(source, Model):
        return source
    if isinstance(source, Mapping) and "schema" not in source:
        from .huggingface.reader import read_config

        return read_config(source)
    if isinstance(source, str) and _is_hub_id(source) and not catalogue.find("model", source):
        from .huggingface.hub import read_from_hub

        return read_from_hub(source)
    return load(Model, "model", source)


def load_hardware(source: Hardware | Source) -> Hardware:
    """A GPU from a catalogue name, what `nvidia-smi` calls it, or a YAML spec.

    >>> load_hardware("NVIDIA H100 80GB HBM3").bandwidth
    3.35 TB/s
    """
    return load(Hardware, "hardware", source)


def load_tier(source: Tier | Source) -> Tier:
    """A memory tier from a catalogue name or a YAML spec.

    >>> load_tier("host-pcie5").bandwidth_per_gpu
    64 GB/s
    """
    return load(Tier, "tier", source)


def load_pim_stack(source: PimStack | Source) -> PimStack:
    return load(PimStack, "PIM stack", source)


def load(cls: type[Loaded], kind: str, source: object, folder: str = "", depth: int = 0) -> Loaded:
    """A spec of class `cls`. A relative path starts from `folder`, and `depth` counts the specs that extend it."""
    if isinstance(source, cls):
        return source
    if isinstance(source, Mapping):
        fields = {str(key): value for key, value in source.items()}
        return _build(cls, kind, {"schema": cls._schema_version} | fields, folder, depth)
    if not isinstance(source, str | os.PathLike):
        own = f"; give its .{kind}" if isinstance(getattr(source, kind, None), cls) else ""
        raise KvmathError(f"{kind} must be a {cls.__name__}, a name or a path, not {shown(source)}{own}")
    text = os.path.expanduser(source)
    path = Path(folder, text)
    if not _is_file(path, kind) and (shipped := catalogue.find(kind, text)):
        spec = cast(Loaded, _read_shipped(cls, kind, shipped))
        return spec.replace(name=text, checkpoint=text) if cls is Model and "/" in text else spec
    if cls is Model and text and (os.path.isdir(path) or path.suffix.lower() in _CHECKPOINT_SUFFIXES):
        from .huggingface.reader import read_checkpoint

        return cast(Loaded, read_checkpoint(path / "config.json" if os.path.isdir(path) else path))
    if _is_file(path, kind):
        return _from_document(cls, kind, read_yaml(path), depth)
    advice = suggestion(text, catalogue.entries(kind))
    if cls is Hardware and (several := re.fullmatch(r"(\d+) *[x×*] *(.+)", text[:80])):
        advice = f"name one GPU, {shown(several[2])}, and give the layout apart, such as a tp of {several[1]}"
    raise KvmathError(f"{kind} {shown(text)} is neither a file nor a known name; {advice}")


def beside(folder: str, name: str, kind: str) -> str:
    """What a file in `folder` means by a name: the spec beside it if there is one."""
    path = os.path.join(folder, name)
    return path if os.path.exists(path) and _is_file(path, kind) else name


def _is_hub_id(text: str) -> bool:
    return bool(_HUB_ID.fullmatch(text)) and not os.path.exists(text) and not text.lower().endswith(_SUFFIXES)


def _is_file(path: str | Path, kind: str) -> bool:
    """A spec's file, a checkpoint's folder, or a name that can only be a file's. Other folders hide nothing."""
    is_checkpoint = kind == "model" and os.path.isfile(os.path.join(path, "config.json"))
    return is_checkpoint or os.path.isfile(path) or str(path).lower().endswith(_SUFFIXES)


def _from_document(cls: type[Loaded], kind: str, document: Document, depth: int = 0) -> Loaded:
    with document.blamed():
        fields = {"name": document.path.stem} | document.content
        for name, field in Documented.model_fields.items():  # `notes:` with nothing after it
            if fields.get(name, "") is None:
                fields[name] = document.path.stem if name == "name" else field.default
        return _build(cls, kind, fields, str(document.path.parent), depth)


@functools.cache
def _read_shipped(cls: type[Loaded], kind: str, path: Path) -> Loaded:
    return _from_document(cls, kind, catalogue.read(path))


def _build(cls: type[Loaded], kind: str, content: dict[str, Any], folder: str, depth: int) -> Loaded:
    version, fields = without_schema(content, cls._schema_version)
    parent = None
    if (base := fields.pop("base", None)) is not None:
        if depth >= _LONGEST_CHAIN:
            raise FieldError(["base"], f"specs extend one another in a circle, or more than {_LONGEST_CHAIN} deep")
        try:
            parent = load(cls, kind, base, folder, depth + 1)
        except KvmathError as error:
            raise FieldError(["base"], str(error)[-400:]) from None
    if version < cls._schema_version:
        fields = cls._migrated(fields, parent)
    spec = cls(**fields) if parent is None else _extended(parent, fields)
    if unknown := min(spec.assumed.keys() - cls.model_fields.keys(), default=None):
        raise FieldError(["assumed", unknown], f"is not a field; {suggestion(unknown, cls.model_fields)}")
    if not fields.get("source"):
        unsourced = {name: "no source given" for name in fields if name in figure_names(cls)}
        spec = spec.replace(assumed=unsourced | spec.assumed)
    return spec


def _extended(parent: Loaded, fields: dict[str, Any]) -> Loaded:
    """`parent` with `fields` replaced. Sources and assumptions add to its own, and so do peaks."""
    if isinstance(fields.get("peak_flops"), dict):
        peaks = (getattr(parent, "peak_flops", None) or {}) | fields["peak_flops"]
        fields = fields | {"peak_flops": {dtype: peak for dtype, peak in peaks.items() if peak is not None}}
    child = parent.replace(**{"aliases": ()} | fields)
    inherited = {name: reason for name, reason in parent.assumed.items() if name not in fields}
    return child.replace(source=tuple(dict.fromkeys(child.source + parent.source)), assumed=inherited | child.assumed)
