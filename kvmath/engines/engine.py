"""What the rest of kvmath asks of a serving engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from .._core.dimensions import Tokens
from .._core.errors import KvmathError
from ..specs.deployment import Deployment, label
from ..specs.hardware import ARCHITECTURES
from ..specs.placement import Pim
from ..specs.view import EngineArgs, View, view_of
from .dialect import Dialect, Settings
from .lines import spelled
from .log import StartupLog
from .startup import BatchLimits, Role, Startup

LARGEST_SHARE = 0.95


class Engine(ABC):
    """One release of an engine. Its other methods take the views that `as_served` gives."""

    name: str  # as `engine=` takes it, such as `vllm 0.35`
    title: str  # as people write it, such as `vLLM 0.35`
    schedules_ahead = True  # whether it picks the next step while one runs, which adds a step to TTFT
    is_newer = False  # than the last release whose rules are known
    dialect: ClassVar[Dialect]
    memory_share: ClassVar[str] = "gpu_memory_utilization"  # the deployment's field for its share of a GPU's memory

    @abstractmethod
    def __init__(self, version: str | None) -> None:
        """None means the newest release known."""

    def launched_with(self, settings: Settings) -> "Engine":
        """With the kernels that a line's flags pick."""
        return self

    def applies_to(self, view: View) -> bool:
        """Whether its rules decide what starts. Elsewhere, memory alone does."""
        known = view.gpu.architecture in ARCHITECTURES and view.gpu.architecture != "tpu"
        return known and not isinstance(view.placement, Pim)

    def as_served(self, view: View) -> View:
        """With the dtypes that it really loads."""
        return view

    def with_defaults(self, deployment: Deployment) -> Deployment:
        """As a line that gives no share of the memory and no context has it, where that differs from kvmath's."""
        return deployment

    @abstractmethod
    def default_limits(self, view: View) -> BatchLimits: ...

    @abstractmethod
    def startup(self, view: View, args: EngineArgs, context: Tokens) -> Startup:
        """With exactly these settings."""

    def log(self, deployment: Deployment) -> StartupLog:
        """The public record of what it logs as it starts."""
        return StartupLog(self, self.checked_view(deployment))

    @abstractmethod
    def command(self, view: View, role: Role | None = None) -> str:
        """The line for one of the deployment's servers, on its first host, quoted for a POSIX shell."""

    def command_notes(self, view: View, role: Role | None = None) -> Iterator[str]:
        """What someone must do besides running that line: fill in its placeholders, and start the other hosts."""
        yield from ()

    def largest_share(self, view: View) -> float:
        """Of a GPU's memory, that is worth advising."""
        return LARGEST_SHARE

    def needs_fp8_checkpoint(self, view: View) -> bool:
        """Whether it would run out of memory in casting the model's own checkpoint to fp8."""
        return False

    def can_leave_towers_out(self, view: View) -> bool:
        return True

    def notes(self) -> Iterator[str]:
        """What holds of all its answers."""
        if self.is_newer:
            yield f"The rules are those of {type(self)(None).title}, the newest that this kvmath knows."

    def memory_notes(self, view: View) -> Iterator[str]:
        yield from ()

    def refusal(self, view: View) -> str | None:
        """Why it would not start whatever the memory, if it would not."""
        return None

    def role_refusal(self, view: View, role: Role) -> str | None:
        """Why a server that starts alone could not take this side of any pair, if it could not."""
        return None

    def pairing_refusal(self, prefill: View, decode: View) -> str | None:
        """Why it would not pass KV from one to the other, if it would not."""
        return None

    def flags(self, view: View, settings: dict[str, Any]) -> str:
        """A deployment's settings as this engine's flags."""
        return " ".join(f"{spelled(name)} {n}" for name, n in self.dialect.written(view, settings).items())

    def checked_view(self, deployment: Deployment) -> View:
        """The deployment as it is served, or an error that says why it is not."""
        view = self.as_served(view_of(deployment))
        if reason := self.refusal(view):
            raise KvmathError(f"{self.title} does not run {label(deployment)}: {reason}")
        return view
