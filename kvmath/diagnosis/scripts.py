"""Find the launches in a command, a script, a manifest, or a report that quotes one."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from .._core.errors import KvmathError, shown
from ..engines import ENGINES
from ..engines.lines import Argument, Line, parsed
from ..engines.secrets import MASK, is_secret, masked
from ..specs.files import LARGEST_YAML, read_text
from .manifests import INSTEAD, Container, container_of, dockerfile_as_script, documents, mappings_in, settings_as_words
from .shell import UNKNOWN, Shell, Word

LONGEST_SCRIPT = 2**16  # characters that are searched for a line

# What the engine's arguments follow: its program, or an image whose entry point that is.
_PROGRAM = re.compile(
    r"\b(vllm|sglang)(?: +serve|\.launch_server|\.entrypoints\.[\w.]*api_server|(?<=dynamo\.vllm)|(?<=dynamo\.sglang))"
    r"(?![^\s\"'])"
)
_VLLM_IMAGE = re.compile(r"(?!.*(?:router|proxy|sidecar|exporter|bench|operator|sim\b)).*vllm")
_RELEASE = re.compile(r"(?:.*/)?(?:vllm(?:-openai[\w-]*|-tpu)?|sglang):v(\d+\.\d+)")
_DOCKER_SWITCH = re.compile(r"-[ditPq]+|--(rm|privileged|init|detach|interactive|tty|read-only|publish-all|replace)")
_LAUNCHER = re.compile(r"[A-Za-z_]\w*=.*|(.*/)?(docker|podman|env|sudo|srun|uvx?|python[\d.]*|vllm|sglang)", re.DOTALL)
_TALKERS = re.compile(r"echo|printf|log\w*|info|warn\w*|die|e?grep|pgrep|pkill|ps|sed|awk|pip3?|git|alias|trap")
# Variables that an engine or its libraries read.
ENGINE_VARIABLE = re.compile(r"(VLLM|SGL|SGLANG|NCCL|PYTORCH|TORCH|CUDA|HIP|ROCR|NVIDIA|FLASHINFER|TRITON)_\w+")

_TYPOGRAPHY = str.maketrans(
    "\xa0\u202f\u3000\u201c\u201d\u2018\u2019", "   \"\"''", "\r\0\ufeff\u200b\U00100000\U00100001"
)
# That of sh, PowerShell or cmd, with the prompt after it; and one that lost its line break.
_CONTINUATION = re.compile(r"(\\{1,2}| [`^])[ \t]*(#.*)?\n(>+ )?|\\ (?= *[-\\])")
_PROMPT = re.compile(r"^[ \t]*(?:(?:\(\S+\) ?)?(?:\S{0,99}@\S{1,200}[$#]|[$%>+]|PS \S+>) |!(?=\w)|ExecStart=)", re.M)
_INLINE_CODE = re.compile(r"`([^`\n]*[^`\s])`")  # of Markdown
_SHELL_START = re.compile(r"\s*((if|for|while|until|case|function|export|declare|local) |\w+\+?=|[\w-]+ ?\(\))")
_PROSE = re.compile(r"""\s*+(?!\(*[A-Za-z_]\w*(\+?=|\[|\(\)))([A-Z\d|*`]|- |[\[(][A-Z\d]|[^'"#=]*[a-z]'[a-z]{1,2} )""")
_OPENS = re.compile(r"""['"]|<<|\$\(|(&&|\||\{)\s*$|^\s*\(""")


class Found(NamedTuple):
    engine: str
    version: str | None  # from an image's tag
    line: Line
    variables: dict[str, str]  # those of the engine's environment that it may read


class Script:
    """`launches` are in the order of the text. `folder` is where a `--config` file is looked for first."""

    def __init__(self, text: str, folder: Path | None = None) -> None:
        self._shell = Shell(self._execute)
        self._folder, self._image = folder or Path(), ""
        self._commands: list[tuple[str, str, list[Word], list[Word], dict[str, str]]] = []
        self._after_launch = False
        self._settings: list[tuple[str, dict[str, Any]]] = []  # pasted files, each with its engine
        self.notes: list[str] = []
        text = UNKNOWN.sub("", text[:LONGEST_SCRIPT].translate(_TYPOGRAPHY))
        try:
            self._read(re.sub(r"(?<!\S)[\u2013\u2014]-?(?=[a-z])", "--", text))
            every = [self._found(*command) for command in self._commands[:100]]
        except RecursionError:
            raise KvmathError(f"the script is nested too deeply; {INSTEAD}") from None
        # A sentence may name the program too.
        whole = [it for it in every if len(it.line.flags) == 1 or any(f.text[0] == "-" for f in it.line.flags)]
        self.launches = whole or every
        if unset := [name for name in self._shell.taken_as_unset if not is_secret(name)]:
            self.notes.append(f"This takes these variables to be unset, as the text leaves them: {listed(unset)}.")

    def _read(self, text: str) -> None:
        nodes = list(mappings_in(text))
        for node, is_document in nodes:
            self._shell.files |= {key: value for key, value in node.items() if isinstance(value, str) and "." in key}
            self._settings += [(name, node) for name in _engines_of_settings(node) if is_document]
        for node, _ in nodes if re.search("vllm|sglang|--max-|--gpu-mem", text) else ():
            if container := container_of(node, self._shell.unknown, self._shell.taken_as_unset):
                self._start(container)
        if not self._commands and re.search("vllm|sglang", text):
            text = _INLINE_CODE.sub(lambda code: f"\n{code[1]}\n" if _PROGRAM.search(code[1]) else code[0], text)
            self._script(dockerfile_as_script(_joined_rows(text)) or text)
            if not self._commands:  # a root prompt looks like a comment
                self._script(re.sub(r"(?m)^[ \t]*# ", "", text))
            for function in [] if self._commands else list(self._shell.functions):
                self._shell.call(function, None)
        if not self._commands:
            for engine, settings in self._settings[:1]:
                self._execute([Word(word) for word in (*ENGINES[engine].dialect.program.split(), "--config", "")], {})
                self._shell.files[""] = yaml.safe_dump(settings, sort_keys=False)

    def _script(self, text: str) -> None:
        """Follow each run of rows that is a statement, and pass over prose and logs."""
        text = re.sub(r"(?m)^Environment=", "export ", _PROMPT.sub("", _joined_rows(text)))
        rows = re.sub(r"<\w[\w -]*(?<! )>", lambda hole: self._shell.unknown(hole[0]), text).split("\n")
        place = 0
        while place < len(rows):
            row, place = rows[place], place + 1
            if not row.strip():
                continue
            if _PROSE.match(row) and not row.startswith("FROM "):
                starts = (word for word in re.finditer(r"\S+", row) if _LAUNCHER.fullmatch(word[0]))
                if not (_PROGRAM.search(row) or " run " in row) or not (start := next(starts, None)):
                    self._after_launch = False
                    continue
                row = row[start.start() :]
            for end in _possible_ends(row, rows, place):
                if tree := self._shell.parse("\n".join([row, *rows[place:end]])):
                    self._shell.run(tree)
                    place = end
                    break
            else:
                self._unparsed(row)

    def _unparsed(self, row: str) -> None:
        quoted = shown(masked(self._shell.plain(row.strip()))[:60])
        if re.search(r"(?:^|\s)--?[a-z]", row) and (_PROGRAM.search(row) or self._after_launch or "docker run" in row):
            raise KvmathError(f"{quoted} is not valid shell; check its quotes and brackets, or {INSTEAD}")
        if _SHELL_START.match(row):
            self.notes.append(f"{quoted} is not valid shell, and was passed over.")

    def _start(self, container: Container) -> None:
        """Without an entry point, a vLLM image runs `vllm serve`."""
        image, words, environment, has_entrypoint = container
        is_vllm = _VLLM_IMAGE.match(image) if image else re.search("--max-model-len|--gpu-memory-u", " ".join(words))
        runs_itself = _PROGRAM.search(" ".join(words)) or re.fullmatch(
            r"(.*/)?(\w*sh|sleep|python3?)", "".join(words[:1])
        )
        program = ["vllm", "serve"] if is_vllm and words and not has_entrypoint and not runs_itself else []
        with self._inside(image, environment):
            self._execute([Word(word) for word in program + words], environment)

    @contextlib.contextmanager
    def _inside(self, image: str, environment: dict[str, str], arguments: list[str] | None = None) -> Iterator[None]:
        outer, self._image = self._image, image
        with self._shell.child(environment, arguments or []):
            yield
        self._image, self._after_launch = outer, False

    def _execute(self, words: list[Word], environment: dict[str, str]) -> None:
        values, after_launch, self._after_launch = [word.value for word in words], self._after_launch, False
        if not values or _TALKERS.fullmatch(values[0]) or "--help" in values:
            return
        if values[0].startswith("--") and after_launch:
            self._commands[-1][3].extend(words)
            self._after_launch = True
            self.notes.append("A line of flags has no backslash before it; this takes it as part of the launch.")
            return
        if values[0] == "FROM" and len(values) > 1:  # a Dockerfile's
            return self._start(Container(values[1], values[2:], environment, False))
        image, place, entrypoint, passed = _docker_run(values, environment) or (self._image, 0, None, environment)
        for at in range(place, len(values)):
            pair = " ".join(values[at : at + 2]) if values[at + 1 : at + 2] == ["serve"] else values[at]
            pair = f"{entrypoint} serve" if at == place and pair == "serve" else pair
            if re.fullmatch(r"(.*/)?(ba|da|z)?sh", values[at - 1] if at > place else entrypoint or ""):
                script = next((n + 1 for n in range(at, len(values) - 1) if re.fullmatch(r"-\w*c", values[n])), 0)
                if script:
                    with self._inside(image, passed, values[script + 2 :]):
                        return self._script(values[script])
            if (program := _PROGRAM.search(pair)) and re.search(r"\s", values[at]):  # for ssh, tmux or sbatch
                with self._inside(image, passed):
                    return self._script(values[at].removeprefix("--wrap="))
            if program:
                end = at + (1 if pair == values[at] or values[at] == "serve" else 2)
                return self._launch(program[1], image, words[:end], words[end:], passed, bool(place))
            if re.match(r"[A-Za-z_]\w*=", values[at]):
                passed = passed | dict([values[at].split("=", 1)])
        if place and entrypoint is None and _VLLM_IMAGE.match(image) and values[place:][:1] not in (["bash"], ["sh"]):
            self._launch("vllm", image, words[:place], words[place:], passed, True)

    def _launch(
        self, engine: str, image: str, program: list[Word], arguments: list[Word], passed: dict[str, str], docker: bool
    ) -> None:
        """The line starts at its launcher, after the variables that it would lack outside its script."""
        program = program[next((at for at, word in enumerate(program) if _LAUNCHER.fullmatch(word.value)), 0) :]
        passed = {name: value for name, value in passed.items() if ENGINE_VARIABLE.fullmatch(name)}
        typed = {word.value.removeprefix("--env=").partition("=")[0] for word in program if "=" in word.value}
        lacking = [name for name in passed if name not in typed and not is_secret(name) and MASK not in passed[name]]
        before = [Word(f"{name}={passed[name]}") for name in lacking if not (docker and UNKNOWN.search(passed[name]))]
        self._commands.append((engine, image, before + program, arguments, passed))
        self._after_launch = True

    def _found(
        self, engine: str, image: str, program: list[Word], words: list[Word], variables: dict[str, str]
    ) -> Found:
        shell, dialect = self._shell, ENGINES[engine].dialect

        def spelled(word: Word) -> str:
            if re.match(r"([\w.-]+=)?\{.*\n", word.value):  # JSON over several rows
                word = Word(re.sub(r"\n\s*", " ", word.value))
            name, equals, value = word.value.partition("=")
            if equals and word.typed is None and re.fullmatch(r"[\w.-]+", name):  # a quoted name would be no assignment
                return f"{name}={shell.spelled(Word(value))}"
            return shell.spelled(word)

        def line_of(words: list[Word]) -> Line:
            arguments = [Argument(shell.plain(w.value), spelled(w), not UNKNOWN.search(w.value)) for w in words]
            return parsed(" ".join(map(spelled, program)), arguments, dialect.names, dialect.aliases)

        line = line_of(words)
        if isinstance(path := line.settings().get("config"), str):
            # Its settings are written out, so that a fix can change them. Those on the line win.
            line, filed = line.replacing(["config"], []), line_of(list(map(Word, self._config(path))))
            filed = filed.replacing([flag.name.removeprefix("no_") for flag in line.flags], [])
            line = line._replace(flags=line.flags + filed.flags)
        release = _RELEASE.match(image)
        return Found(engine, release and release[1], line, variables)

    def _config(self, path: str) -> list[str]:
        """From the text itself, or else from this machine."""
        name = os.path.basename(path)
        places = (self._folder / path, self._folder / name, Path(os.path.expanduser(path)))
        on_disk = next((place for place in places if name.endswith((".yaml", ".yml")) and os.path.isfile(place)), None)
        if name in self._shell.files:
            text = self._shell.files[name]
        elif len(self._settings) == 1:
            return settings_as_words(self._settings[0][1])
        elif on_disk:
            text = masked(read_text(on_disk, LARGEST_YAML))
            self.notes.append(f"The settings of --config were read from {on_disk}.")
        else:
            raise KvmathError(f"--config {shown(path)} is not on this machine; paste that file below the line")
        with contextlib.suppress(yaml.YAMLError):
            if len(content := documents(text.expandtabs(2))) == 1 and isinstance(content[0], dict):
                return settings_as_words(content[0])
        raise KvmathError(f"--config {shown(path)} is not a YAML mapping of settings")


def listed(names: list[str], most: int = 20) -> str:
    names = [name[:60] for name in dict.fromkeys(names)]
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def _joined_rows(text: str) -> str:
    """Without whole rows of comments, which people leave between continued rows, and without the continuations."""
    return _CONTINUATION.sub(" ", re.sub(r"(?m)^[ \t]*#.*\n?|`#[^`\n]*`", "", text))


def _possible_ends(row: str, rows: list[str], place: int) -> Iterator[int]:
    """A statement of several rows ends where its indentation does, or with a quote or a bracket."""
    yield place
    if _SHELL_START.match(row) or _OPENS.search(row):
        indent = len(row) - len(row.lstrip())
        for end, last in enumerate(rows[place:], place + 1):
            closes = re.search(r"""^\s*(fi|done|esac)\b|[;\s](fi|done|esac)$|[)}'"]""", last)
            if last.strip() and (closes or not last[: indent + 1].isspace() or rows[end - 2].endswith(("&&", "|"))):
                yield end


def _docker_run(values: list[str], outer: dict[str, str]) -> tuple[str, int, str | None, dict[str, str]] | None:
    """Its image, the place of the word after that, its entry point, and the variables that it passes in."""
    runs = (at for at in range(1, len(values)) if values[at] == "run" and re.search("docker|podman", values[at - 1]))
    if not (place := next(runs, -1) + 1):
        return None
    entrypoint, passed = None, {}
    while place < len(values) - 1 and values[place].startswith("-"):
        option, equals, value = values[place].partition("=")
        if not equals and not _DOCKER_SWITCH.fullmatch(option):
            value, place = values[place + 1], place + 1
        place += 1
        name, equals, given = value.partition("=")
        if option in ("-e", "--env") and (equals or name in outer):
            passed[name] = given if equals else outer[name]
        entrypoint = value if option == "--entrypoint" else entrypoint
    while (
        place < len(values) - 1 and UNKNOWN.fullmatch(values[place]) and values[place + 1].startswith(("vllm", "lms"))
    ):
        place += 1  # options in a variable that the text does not set
    return (values[place], place + 1, entrypoint, passed) if place < len(values) else None


def _engines_of_settings(node: dict[str, Any]) -> list[str]:
    """The engine whose `--config` file this is, if any: most keys are its flags, and one is only its own."""
    keys = {key.lstrip("-").replace("-", "_") for key in node}
    names = {engine: {*ENGINES[engine].dialect.names, *ENGINES[engine].dialect.aliases} for engine in ENGINES}
    for engine in sorted(ENGINES, key=lambda engine: -len(keys & names[engine]))[:1]:
        known = [key for key in keys if key in names[engine] or ENGINES[engine].dialect.is_harmless(key)]
        if 2 * len(known) >= len(keys) and any("_" in key for key in keys & names[engine]):
            return [engine]
    return []
