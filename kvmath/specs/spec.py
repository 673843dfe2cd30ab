"""What all specs share: they are validated once, frozen, and hold plain numbers in base units."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, NoReturn, Self, TypeAlias, TypeVar, cast

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError
from pydantic_core import core_schema

from .._core.arguments import flag, real, single, whole
from .._core.errors import KvmathError, one_of, shown, suggestion
from .._core.export import jsonable
from .._core.terms import Function, Term
from .._core.units import Quantity, measured

LARGEST_SHAPE = 2**40
_NEEDS = {
    "string_type": "needs text",
    "tuple_type": "needs a list",
    **dict.fromkeys(("dict_type", "model_type", "model_attributes_type"), "needs a mapping of `key: value`"),
}
Value = TypeVar("Value")
AnySpec = TypeVar("AnySpec", bound="Spec")


class FieldError(KvmathError):
    """A bad field, with the keys that lead to it so that a reader can name the line."""

    def __init__(self, path: Sequence[str | int], problem: str) -> None:
        where = ".".join(map(str, path))
        super().__init__(problem if not path or problem.startswith(f"{where} ") else f"{where}: {problem}")
        self.path, self.problem = tuple(path), problem

    def __reduce__(self) -> tuple[Any, ...]:
        return FieldError, (self.path, self.problem)


class FrozenDict(dict[str, Value]):
    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("specs are frozen; use .replace()")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


class Traceable(NamedTuple):
    """Marks a field as a number that derivations follow. A `figure` with a unit reads as a quantity."""

    kind: str
    unit: str = ""


class ReadBy:
    """Marks a field as whatever `read` makes of its value.

    pydantic's PlainValidator would also build the schema of the field's type, which slows every start.
    """

    def __init__(self, read: Callable[[Any], Any]) -> None:
        self.read = read

    def __get_pydantic_core_schema__(self, annotation: Any, handler: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(self.read)


def whole_from(least: int, most: int = LARGEST_SHAPE) -> ReadBy:
    return ReadBy(lambda value: whole("", value, least=least, most=most))


def real_between(least: float, most: float) -> ReadBy:
    return ReadBy(lambda value: real("", value, least=least, most=most))


def word_from(*words: str) -> ReadBy:
    return ReadBy(lambda value: one_of("the value", value, words))


def in_unit(unit: str, *, zero: bool = False) -> ReadBy:
    return ReadBy(lambda value: single("", value, unit, zero=zero))


def read_flag(value: object) -> bool:
    words = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
    return flag("", words.get(value.strip().lower(), value) if isinstance(value, str) else value)


# The model's numbers are typed loosely because a replay puts `Term`s in their place.
Shape: TypeAlias = Annotated[Any, whole_from(1), Traceable("shape")]
ShapeOrZero: TypeAlias = Annotated[Any, whole_from(0), Traceable("shape")]
Span: TypeAlias = Annotated[Any, whole_from(1), Traceable("shape", "token")]
Whole: TypeAlias = Annotated[int, whole_from(1)]
Flag: TypeAlias = Annotated[bool, ReadBy(read_flag)]
Size: TypeAlias = Annotated[Quantity, in_unit("B"), Traceable("figure", "B")]
Bandwidth: TypeAlias = Annotated[Quantity, in_unit("B/s"), Traceable("figure", "B/s")]
Duration: TypeAlias = Annotated[Quantity, in_unit("s", zero=True), Traceable("figure", "s")]
Lines: TypeAlias = Annotated[
    tuple[str, ...], BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)
]
frozen = AfterValidator(FrozenDict)


def _marks(annotation: Any) -> tuple[Any, ...]:
    return getattr(annotation, "__metadata__", ())


def _quantity_property(name: str, unit: str) -> property:
    def read(spec: Spec) -> Any:
        value = vars(spec)[name]
        if isinstance(value, dict):
            return FrozenDict({key: measured(number, unit) for key, number in value.items()})
        return None if value is None else measured(value, unit)

    return property(read)


if TYPE_CHECKING:
    from pydantic._internal._model_construction import ModelMetaclass
else:
    ModelMetaclass = type(BaseModel)


class _SpecType(ModelMetaclass):
    @property
    def __signature__(cls) -> inspect.Signature:
        """Names and defaults for `help()`. pydantic's own signature would spell out every validator."""
        leading = inspect.signature(cls.__init__).parameters  # type: ignore[misc]
        return inspect.Signature(
            [
                inspect.Parameter(
                    name,
                    inspect.Parameter.POSITIONAL_OR_KEYWORD if name in leading else inspect.Parameter.KEYWORD_ONLY,
                    default=inspect.Parameter.empty if field.is_required() else field.default,
                )
                for name, field in cast(type[BaseModel], cls).model_fields.items()
            ]
        )

    @__signature__.setter
    def __signature__(cls, pydantics: object) -> None:
        pass


class Spec(BaseModel, metaclass=_SpecType):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, arbitrary_types_allowed=True)

    _traceable: ClassVar[dict[str, Traceable]] = {}
    _symbol_prefix: ClassVar[str] = ""
    _provenance: ClassVar[frozenset[str]] = frozenset()  # fields that equality ignores

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise self._worded(error) from None

    @classmethod
    def _worded(cls, error: ValidationError) -> FieldError:
        first = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
        path, cause = first["loc"], first.get("ctx", {}).get("error")
        if isinstance(cause, FieldError):
            return FieldError((*path, *cause.path), cause.problem)
        if first["type"] == "extra_forbidden":
            return FieldError(
                (*path[:-1], str(path[-1])[:80]), f"unknown key; {suggestion(path[-1], cls.model_fields)}"
            )
        if first["type"] == "missing":
            return FieldError(path, "is required")
        needs = _NEEDS.get(first["type"]) or first["msg"][:200].replace("Input should be", "needs")
        return FieldError(path, str(cause) if cause else f"{needs}, not {shown(first['input'])}")

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        cls._traceable = {}
        for name, field in cls.model_fields.items():
            optional = (mark for member in getattr(field.annotation, "__args__", ()) for mark in _marks(member))
            for mark in (*field.metadata, *optional):
                if isinstance(mark, Traceable):
                    cls._traceable[name] = mark
                    if mark.kind == "figure" and mark.unit:
                        setattr(cls, name, _quantity_property(name, mark.unit))

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, validated again."""
        return type(self)(**{name: getattr(self, name) for name in type(self).model_fields} | changes)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        return self.replace(**update or {})  # pydantic's own would skip validation

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        return self  # it is frozen all the way down

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON would hold them. A quantity is its `value` in the base `unit`."""
        return {name: jsonable(getattr(self, name)) for name in type(self).model_fields}

    def _symbol(self, name: str) -> str:
        """What derivations and errors call a field."""
        return self._symbol_prefix + name

    def _identity(self) -> tuple[Any, ...]:
        return tuple(vars(self)[name] for name in type(self).model_fields if name not in self._provenance)

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is type(self) and self._identity() == other._identity())

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr_args__(self) -> list[tuple[str | None, Any]]:
        fields = type(self).model_fields.items()
        return [(name, getattr(self, name)) for name, field in fields if vars(self)[name] != field.default]

    def __str__(self) -> str:
        return repr(self)

    def __getstate__(self) -> dict[Any, Any]:
        return super().__getstate__() | {"__dict__": plain_fields(self)}


class Documented(Spec):
    """A spec that can be a file. `assumed` maps each figure that has no source to what stands in for one."""

    name: str = ""
    aliases: Lines = ()
    source: Lines = ()
    checked: str = ""  # the date of the entry
    notes: Lines = ()
    assumed: Annotated[dict[str, str], frozen] = FrozenDict()

    _provenance: ClassVar[frozenset[str]] = frozenset({"name", "aliases", "source", "checked", "notes", "assumed"})
    _schema_version: ClassVar[int] = 1  # of the files that this release writes
    _retired: ClassVar[tuple[str, ...]] = ()  # keys that only earlier versions have

    @classmethod
    def _migrated(cls, fields: dict[str, Any], base: Any) -> dict[str, Any]:
        """The fields of a file of an earlier version, as this one has them. `base` is the spec that it extends."""
        return fields

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, validated again."""
        still_assumed = {name: reason for name, reason in self.assumed.items() if name not in changes}
        return super().replace(**{"assumed": still_assumed} | changes)


def assumptions(spec: Documented, *names: str) -> list[str]:
    """One note for those of the named figures that are assumed, if any is."""
    figures = {name: getattr(spec, name) for name in names if name in spec.assumed}
    found = [f"{name}{'' if isinstance(n, dict) else f' of {n}'} ({spec.assumed[name]})" for name, n in figures.items()]
    return [f"Assumed: {spec.name} {', '.join(dict.fromkeys(found))}."] if found else []


def plain_fields(spec: Spec) -> dict[str, Any]:
    """The fields, with each quantity as a number in its base unit."""
    return {name: vars(spec)[name] for name in type(spec).model_fields}


def figure_names(kind: type[Spec]) -> list[str]:
    """The fields that hold numbers which a calculation uses."""
    return list(kind._traceable)


def required(spec: Spec, name: str) -> Any:
    """A field that a spec may leave out, or an error that names it."""
    if (number := vars(spec)[name]) is None:
        label = getattr(spec, "name", None) or "the spec"
        raise KvmathError(f"this needs `{spec._symbol(name)}`, which is not given for {label}")
    return number


def traced(spec: AnySpec) -> AnySpec:
    """A copy in which every number is a `Term`."""

    def lift(name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(lift(name, item) for item in value)
        if isinstance(value, dict):
            return {key: lift(name, item) for key, item in value.items()}
        if isinstance(value, Spec):
            return traced(value)
        if value is None or name not in spec._traceable:
            return value
        kind, unit = spec._traceable[name]
        return Term(kind, value, (), spec._symbol(name), unit)

    copy = spec.__copy__()
    fields = {name: lift(name, value) for name, value in plain_fields(spec).items()}
    object.__setattr__(copy, "__dict__", fields | {"_original": spec})
    return copy


def untraced(spec: AnySpec) -> AnySpec:
    return cast(AnySpec, vars(spec).get("_original", spec))


def once_per_spec(function: Function) -> Function:
    """Keep a function's results on its first argument, a spec or a view, for as long as that lives."""

    @functools.wraps(function)
    def remembered(spec: Any, *arguments: Any) -> Any:
        key = (function, arguments) if arguments else function
        try:
            return spec.__dict__["_memo"][key]
        except KeyError:
            pass
        result = spec.__dict__.setdefault("_memo", {})[key] = function(spec, *arguments)
        return result

    return cast(Function, remembered)
