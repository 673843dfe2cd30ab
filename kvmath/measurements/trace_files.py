"""Read a `Trace` from a table, from JSON lines or from files of agent sessions."""

import contextlib
import itertools
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._core.arguments import naming, real, whole
from .._core.errors import KvmathError, shown
from .._core.progress import progress
from ..serving.lru import Blocks
from ..serving.recording import Reals
from ..serving.trace import Trace
from ..serving.workloads import LONGEST
from ..specs.files import as_path, is_json, json_records, read_text
from .sheet import Sheet, column_name, read_sheet

LARGEST_TRACE = 512 * 2**20  # bytes
MOST_LINES = 6_000_000

# Our name for a column, and Azure's, BurstGPT's, Mooncake's and others'.
_SPELLINGS = {
    "input_tokens": ("contexttokens", "context_tokens", "request_tokens", "input_length", "prompt_tokens"),
    "output_tokens": ("generatedtokens", "generated_tokens", "response_tokens", "output_length", "completion_tokens"),
    "timestamp_s": ("time_s", "t_s"),
    "timestamp_ms": ("time_ms",),
    "timestamp": (),
}
_NAMES = {spelling: name for name, others in _SPELLINGS.items() for spelling in (name, *others)}
_NEEDS = "timestamp_s, input_tokens and output_tokens"
_LENGTHS = ("input_tokens", "output_tokens")
_CLOCKS = ("timestamp_s", "timestamp_ms", "timestamp")
_BLOCK_SIZES = (512, 4096, 2048, 1024, 256, 128, 64, 32, 16, 8, 4, 2, 1)  # Mooncake's first
_LATEST = 1e15  # a timestamp


def load_trace(path: str | os.PathLike[str]) -> Trace:
    """Recorded requests, for `forecast`, `replay` and `fleet`. The file, of at most 512 MiB, is one of:

    - CSV or JSON lines with `timestamp_s`, `input_tokens` and `output_tokens`;
    - Azure's or BurstGPT's CSV, or Mooncake's JSON lines;
    - agent sessions in kv-cache-tester's JSON, or a folder of them.
    """
    with naming("path"):
        file = as_path(path)
    if os.path.isdir(file):
        return _from_sessions(file, _sessions_in(file))
    text = read_text(file, LARGEST_TRACE)
    if text.count("\n") > MOST_LINES:
        raise KvmathError(f"{file}: has more than the limit of {MOST_LINES:,} lines; take a part of it")
    if not is_json(file, text):
        sheet = read_sheet(file, text, _NAMES.get, _NEEDS)
        sheet = sheet.with_plain_numbers([name for name in _CLOCKS if not _holds_dates(sheet, name)], _LENGTHS)
        is_burstgpt = "request_tokens" in sheet.headings
        return _trace(file, _requests(sheet, "s" if is_burstgpt else None), sheet.notes)
    records = json_records(file, text)
    line, first = next(records, (1, {}))
    records = itertools.chain([(line, first)], records)
    if "requests" in first:
        return _from_sessions(file, ((file, record) for _, record in records))
    return _from_records(file, first, records)


def _sessions_in(folder: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    files = sorted(file for file in folder.glob("*") if file.suffix.lower() in (".json", ".jsonl") and file.is_file())
    if not 0 < sum(file.stat().st_size for file in files) <= LARGEST_TRACE:
        raise KvmathError(f"{folder}: must hold JSON files of sessions, within the limit of {LARGEST_TRACE >> 20} MiB")
    for file in progress(files, f"Reading {folder.name}"):
        yield from ((file, session) for _, session in json_records(file, read_text(file, LARGEST_TRACE)))


def _from_records(file: Path, first: dict[str, Any], records: Iterator[tuple[int, dict[str, Any]]]) -> Trace:
    keys = {name: key for key in first if (name := _NAMES.get(column_name(key)))}
    sheet = Sheet(file, "", [], {name: [] for name in keys}, [], [])
    counts, ids = [], bytearray()
    for line, record in records:
        sheet.lines.append(line)
        for name, key in keys.items():
            sheet.columns[name].append(record.get(key))
        try:
            counts.append(_add_ids(ids, record))
        except KvmathError as error:
            raise sheet.error(-1, str(error)) from None
    # Mooncake's timestamps are milliseconds. Qwen's traces have the same keys and a chat_id, and count seconds.
    requests = _requests(sheet, "s" if "chat_id" in first else "ms" if "input_length" in first else None)
    prompts, listed = requests[1], np.array(counts)
    for size in _BLOCK_SIZES:
        if np.all((np.abs(prompts / size - listed) < 1) | (listed == 0)):
            return _trace(file, requests, [], Blocks(size, listed, np.frombuffer(ids, np.int64)))
    return _trace(file, requests, [f"{file.name}: hash_ids are not used, as no block size fits their number."])


def _add_ids(ids: bytearray, request: dict[str, Any]) -> int:
    """Append a request's block ids, numbers of any size or text, as 64-bit integers, and count them."""
    own = request.get("hash_ids") or []
    try:
        ids += struct.pack(f"{len(own)}q", *map(hash, list.copy(own)))  # which fails if it is no list
    except TypeError:
        raise KvmathError(f"hash_ids: needs a list of whole numbers, not {shown(own)}") from None
    return len(own)


def _requests(sheet: Sheet, unit: str | None) -> Reals:
    """Three rows: seconds, input tokens and output tokens. `unit` is the format's for a bare `timestamp`."""
    clock = next((name for name in _CLOCKS if name in sheet.columns), "timestamp_s")
    if missing := [name for name in (clock, *_LENGTHS) if name not in sheet.columns]:
        raise KvmathError(f"{sheet.path}: has no {' or '.join(missing)}; a trace needs {_NEEDS}")
    if not sheet.lines:
        raise KvmathError(f"{sheet.path}: has no requests")
    if _holds_dates(sheet, clock):
        seconds = np.array(sheet.seconds_from_first(clock))
    elif unit := clock.partition("_")[2] or unit:
        seconds = _numbers(sheet, clock, _LATEST) / (1000 if unit == "ms" else 1)
    else:
        raise KvmathError(f"{sheet.path}: `timestamp` has no unit; name it timestamp_s or timestamp_ms")
    return np.array([seconds, *(_numbers(sheet, name, LONGEST, counts=True) for name in _LENGTHS)])


def _holds_dates(sheet: Sheet, name: str) -> bool:
    return any(":" in str(cell) for cell in sheet.columns.get(name, [])[:1])


def _numbers(sheet: Sheet, name: str, most: float, *, counts: bool = False) -> Reals:
    """A column of numbers from 0 to `most`: all at once if they are plain, or else cell by cell."""
    cells = sheet.columns[name]
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        numbers = np.fromiter(map(float, cells), float)
        if np.all((numbers >= 0) & (numbers <= most)) and not (counts and np.any(numbers % 1)):
            return numbers
    numbers = np.empty(len(cells))
    for row, cell in enumerate(progress(cells, f"Reading {name}")):
        try:
            numbers[row] = whole(name, cell, least=0, most=int(most)) if counts else real(name, cell, most=most)
        except KvmathError as error:
            raise sheet.error(row, str(error)) from None
    return numbers


def _from_sessions(source: Path, sessions: Iterator[tuple[Path, dict[str, Any]]]) -> Trace:
    """Every session starts at time 0, and a block's id means nothing outside its session."""
    rows, counts, ids, sizes = [], [], bytearray(), []
    for place, (file, session) in enumerate(sessions, 1):
        with naming(f"{file}, session {shown(session.get('id', place))}"):
            for start, agent, call in _calls(session):
                with naming(f"the request at {start:g} s"):
                    lengths = [whole(key, call.get(key), least=0, most=LONGEST) for key in ("in", "out")]
                    think = call.get("think_time")
                    pause = np.nan if think is None else real("think_time", think, most=_LATEST)
                    rows.append((start, *lengths, pause, place, agent))
                    counts.append(_add_ids(ids, call))
            sizes.append(whole("block_size", session.get("block_size"), most=LONGEST))
    if not rows or len(set(sizes)) > 1:
        raise KvmathError(f"{source}: its sessions must have requests, and all the same block_size")
    requests, callers = np.split(np.transpose(rows), 2)
    own_ids = np.frombuffer(ids, np.int64) + (np.repeat(callers[1].astype(np.int64), counts) << 40)
    notes = [f"{source.name}: its sessions are taken to start together."] if len(sizes) > 1 else []
    return _trace(source, requests, notes, Blocks(sizes[0], np.array(counts), own_ids), callers)


def _calls(agent: dict[str, Any], spawned: float = 0, number: int = 0) -> Iterator[tuple[float, int, dict[str, Any]]]:
    """An agent's requests and its sub-agents', each with its time in the session and its agent's number."""
    calls = agent.get("requests")
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise KvmathError(f"requests: needs a list of requests, not {shown(calls)}")
    times = [real("t", call.get("t"), most=_LATEST) for call in calls]
    origin = spawned if min(times, default=0) < spawned else 0  # older recordings time a sub-agent from its own start
    for place, (time, call) in enumerate(zip(times, calls, strict=True), 1):
        if not number and "requests" in call:
            yield from _calls(call, time, place)
        else:
            yield origin + time, number, call


def _trace(path: Path, requests: Reals, notes: list[str], blocks: Blocks | None = None, callers: Any = None) -> Trace:
    """The requests that have a prompt, in order of arrival."""
    seconds, prompts, _ = requests
    order = np.argsort(seconds, kind="stable")
    order = order[prompts[order] > 0]
    if not len(order):
        raise KvmathError(f"{path}: has no requests with a prompt")
    arrivals, prompts, outputs = requests[:, order]
    tied = np.count_nonzero(np.diff(arrivals) == 0)
    tallies = {
        "have no prompt, and are left out": len(seconds) - len(order),
        "have no output, and are given one token": np.count_nonzero(outputs == 0),
        "arrive at the same time as the one before: the clock may be coarse": tied if tied > len(order) / 2 else 0,
    }
    notes = notes + [f"{path.name}: {n:,} of {len(seconds):,} requests {what}." for what, n in tallies.items() if n]
    lengths = prompts.astype(np.int64), np.maximum(outputs, 1).astype(np.int64)
    blocks = blocks.of(order) if blocks and blocks.ids.size else None
    callers = None if callers is None else callers[:, order]
    return Trace(path.name, arrivals - arrivals[0], *lengths, tuple(notes), _blocks=blocks, _callers=callers)
