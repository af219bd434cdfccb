"""The cluster description file: TOML, which a person can write and `sparcel calibrate` does."""

import json
import math
import os
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

from sparcel.graph.errors import FormatError, PlacementError
from sparcel.partition.devices import MAX_DEVICES, Device, Hardware, Host, Link, parse_bytes

T = TypeVar("T", Host, Link)
VERSION = 1
_LARGEST_FILE = 4 << 20
_LINKS = ("within_host", "between_hosts")
_DEVICE_KEYS = ("name", "devices", "memory", "threads")
_COUNTS = ("cores", "devices", "threads")
_MAY_BE_ZERO = ("latency", "overhead", "driver_seconds")


def read_description(path: str | os.PathLike[str]) -> Hardware:
    name = repr(os.fspath(path))
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise ValueError(f"it is longer than {_LARGEST_FILE} bytes")
        return parse_description(data.decode())
    except OSError as error:
        raise FormatError(f"{name} cannot be read: {error.strerror}") from error
    except ValueError as error:
        raise FormatError(f"{name} is not a valid cluster description: {error}") from error


def write_description(hardware: Hardware, path: str | os.PathLike[str]) -> None:
    Path(path).write_text(description_text(hardware), encoding="utf-8")


def with_rates(hardware: Hardware, path: str | os.PathLike[str]) -> Hardware:
    """The same devices, with a file's rates. A host that the file does not name takes those of its first."""
    described = read_description(path)
    hosts = {}
    for k, device in enumerate(hardware.devices):
        rates = described.hosts.get(device.host, described.host(0))
        hosts[device.host] = replace(rates, cores=hardware.host(k).cores or rates.cores)
    return replace(described, devices=hardware.devices, hosts=hosts)


def description_text(hardware: Hardware) -> str:
    sections = [_table(None, {"version": VERSION, "driver_seconds": hardware.driver_seconds})]
    sections += [_table(f"[{name}]", asdict(getattr(hardware, name))) for name in _LINKS]
    for (host, memory, threads), run in groupby(hardware.devices, lambda d: (d.host, d.memory, d.threads)):
        devices = {"name": host, "devices": len(list(run)), "memory": memory, "threads": threads}
        sections.append(_table("[[hosts]]", devices | asdict(hardware.hosts.get(host, Host()))))
    return "\n".join(sections)


def _table(heading: str | None, entries: Mapping[str, Any]) -> str:
    def text(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")

    lines = [f"{key} = {text(value)}" for key, value in entries.items() if value is not None]
    return "".join(f"{line}\n" for line in (heading, *lines) if line)


def parse_description(text: str) -> Hardware:
    """Raises ValueError with the cause."""
    try:
        return _hardware(tomllib.loads(text))
    except (PlacementError, RecursionError) as error:
        raise ValueError(error) from error


def _hardware(document: Mapping[str, Any]) -> Hardware:
    version, entries, default = document.get("version"), document.get("hosts"), Hardware(())
    if type(version) is not int or version < 1:
        raise ValueError(f"it must start with `version = {VERSION}`")
    if version > VERSION:
        raise ValueError(f"it has the format version {version}; upgrade Sparcel to read it")
    _check_keys(document, ["version", "driver_seconds", "hosts", *_LINKS], "the file")
    if not isinstance(entries, list) or not entries:
        raise ValueError("it needs at least one [[hosts]] table")
    devices: list[Device] = []
    hosts: dict[str, Host] = {}
    for number, entry in enumerate(entries):
        _check_keys(entry, [*_DEVICE_KEYS, *(field.name for field in fields(Host))], "[[hosts]]")
        name = entry.get("name", f"host-{number}")
        if not isinstance(name, str):
            raise ValueError(f"a host's name is text, not {name!r}")
        count, threads = (_number(key, entry.get(key, 1)) for key in ("devices", "threads"))
        if len(devices) + count > MAX_DEVICES:
            raise ValueError(f"it describes more than {MAX_DEVICES} devices")
        memory = parse_bytes(entry.get("memory"))
        devices += [Device(f"cpu:{len(devices) + k}", name, memory, threads=threads) for k in range(count)]
        rates = {key: value for key, value in entry.items() if key not in _DEVICE_KEYS}
        hosts[name] = _changed(hosts.get(name, Host()), rates, "[[hosts]]")
    within, between = (_changed(getattr(default, name), document.get(name, {}), f"[{name}]") for name in _LINKS)
    driver_seconds = _number("driver_seconds", document.get("driver_seconds", default.driver_seconds))
    return Hardware(tuple(devices), hosts, within, between, driver_seconds)


def _changed(rates: T, table: Any, where: str) -> T:
    _check_keys(table, [field.name for field in fields(rates)], where)
    return replace(rates, **{key: _number(key, value) for key, value in table.items()})


def _check_keys(table: Any, known: list[str], where: str) -> None:
    if not isinstance(table, dict):
        raise ValueError(f"{where} must be a table, not {table!r}")
    for key in table:
        if key not in known:
            raise ValueError(f"{where} has the unknown key {key!r}; the keys are {', '.join(known)}")


def _number(key: str, value: Any) -> Any:
    kinds, wanted = ((int,), "whole number") if key in _COUNTS else ((int, float), "number")
    least = 0 if key in _MAY_BE_ZERO else math.ulp(0)
    if type(value) not in kinds or not least <= value < 1e30:
        raise ValueError(f"{key} must be a {wanted} {'above' if least else 'of at least'} 0, not {value!r}")
    return value
