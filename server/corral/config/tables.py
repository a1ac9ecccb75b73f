"""How the tables of models relate: which extend another, share a worker, or clash in a name."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TypeAlias

from corral.config.model import ModelSettings
from corral.errors import ConfigError

Tables: TypeAlias = Mapping[str, ModelSettings]


def extended(name: str, tables: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """A table as it is written, over those that it extends. Aliases are not inherited."""
    table, chain = tables[name], [name]
    while isinstance(base := tables[chain[-1]].get("extends"), str):
        if base not in tables or base in chain:
            problem = "that makes a circle" if base in chain else "there is no such model"
            raise ConfigError(f"models.{chain[-1]}.extends: it names {base}, but {problem}.")
        table = {key: value for key, value in tables[base].items() if key != "aliases"} | table
        chain.append(base)
    return table


def by_worker(tables: Tables) -> dict[str, dict[str, ModelSettings]]:
    """The tables that share each worker, under the `loading` that they have in common."""
    groups: defaultdict[str, dict[str, ModelSettings]] = defaultdict(dict)
    for name, table in tables.items():
        groups[table.loading][name] = table
    return dict(groups)


def check_names(tables: Tables) -> None:
    adapters: dict[str, str] = {}
    for table in tables.values():
        for name in table.adapter_names:
            # Tables on one worker may list the same adapter, and then the first serves it.
            if name in tables or adapters.setdefault(name, table.loading) != table.loading:
                raise ValueError(f"An adapter and another model are both named {name}")
    owners = {name: name for name in (*tables, *adapters)}
    for name, table in tables.items():
        for alias in table.aliases:
            if (owner := owners.setdefault(alias, name)) != name:
                raise ValueError(f"{alias} cannot be an alias of {name}, as it names {owner}")
