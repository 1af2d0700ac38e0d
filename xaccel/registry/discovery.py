"""Finds the installed plugins. One that is faulty is listed as broken, and harms no other."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pluggy

from xaccel.errors import ConfigError
from xaccel.registry import specs
from xaccel.registry.specs import API_VERSION, DEVICE_API_VERSION, BackendSpec, Probe

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


@dataclass(frozen=True)
class Registry:
    """The specs, best first, and the error of each broken plugin or backend by its name."""

    specs: list[BackendSpec] = field(default_factory=list)
    broken: dict[str, str] = field(default_factory=dict)


@functools.cache
def discover() -> Registry:
    """Load every plugin in the entry-point group `xaccel`. This imports no framework."""
    registry = Registry()
    offered: list[tuple[EntryPoint, BackendSpec]] = []
    for entry in entry_points("xaccel"):
        try:
            offered += [(entry, spec) for spec in _load(entry)]
        except (Exception, SystemExit) as error:
            registry.broken[entry.name] = (
                f"{_named(entry)} fails to load. Fix or uninstall it. "
                f"{type(error).__name__}: {error}"
            )
    with_device_api = {
        spec.framework
        for _, spec in offered
        if spec.offers_device_api and spec.api_version == API_VERSION
    }
    owners: dict[str, str] = {}
    for entry, spec in offered:
        if spec.name in owners:
            registry.broken[entry.name] = (
                f"{_named(entry)} offers a duplicate name: {spec.name} belongs to "
                f"{owners[spec.name]}. Rename the backend, or uninstall one of the two."
            )
        elif spec.api_version == DEVICE_API_VERSION and spec.framework not in with_device_api:
            registry.broken[spec.name] = (
                f"{_named(entry)} adds the framework {spec.framework} with api_version "
                f"{spec.api_version}, but a new framework now needs version {API_VERSION}. Upgrade "
                "the plugin. Its author should port its Engine as docs/new-framework.md and "
                f"xaccel's changelog describe, and then set api_version={API_VERSION}."
            )
        elif spec.api_version not in (DEVICE_API_VERSION, API_VERSION):
            registry.broken[spec.name] = (
                f"{_named(entry)} has api_version {spec.api_version}, but this xaccel has plugin "
                f"API version {DEVICE_API_VERSION} for a device and {API_VERSION} for a framework. "
                "Upgrade the older of the two."
            )
        else:
            owners[spec.name] = entry.name
            registry.specs.append(spec)
    registry.specs.sort(key=lambda spec: -spec.priority)
    return registry


def run_probe(spec: BackendSpec) -> Probe:
    """The spec's probe. One that raises counts as broken."""
    try:
        probe = spec.probe()
        if not isinstance(probe, Probe):
            raise TypeError(f"it returned {probe!r}, not an xaccel.plugin.Probe")
    except Exception as error:
        return Probe("broken", f"Its probe failed with {type(error).__name__}: {error}")
    return probe


def entry_points(group: str) -> list[EntryPoint]:
    """The group's entry points. xaccel's own come first, so that no plugin takes their names."""
    from importlib import metadata  # Slow to import, and `import xaccel` should be quick.

    found: dict[tuple[str, str], tuple[bool, EntryPoint]] = {}
    for distribution in metadata.distributions():
        for entry in distribution.entry_points:
            if entry.group == group:
                third_party = distribution.metadata["Name"] != "xaccel"
                found.setdefault((entry.name, entry.value), (third_party, entry))
    return [entry for _, entry in sorted(found.values(), key=lambda f: (f[0], f[1].name))]


def _named(entry: EntryPoint) -> str:
    return f"The plugin {entry.name} ({entry.value})"


def _load(entry: EntryPoint) -> list[BackendSpec]:
    # A manager for each plugin: in a shared one, a single fault would stop them all.
    manager = pluggy.PluginManager("xaccel")
    manager.add_hookspecs(specs)
    manager.register(entry.load(), entry.name)
    manager.check_pending()
    results = manager.hook.xaccel_backends()
    if not results:
        raise ConfigError("It has no xaccel_backends function marked with @xaccel.hookimpl.")
    offered = results[0]
    if not isinstance(offered, (list, tuple)) or not all(map(_is_spec, offered)):
        raise ConfigError(
            "xaccel_backends must return a list of BackendSpec, each with a lower-case name and "
            f"device and a whole priority, not {offered!r}."
        )
    return list(offered)


def _is_spec(spec: object) -> bool:
    return (
        isinstance(spec, BackendSpec)
        and isinstance(spec.priority, int)
        and all(isinstance(text, str) and text.islower() for text in (spec.name, spec.device))
    )
