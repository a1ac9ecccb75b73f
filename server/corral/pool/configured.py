"""From the tables of the settings to models, of which those that load alike share an instance."""

from collections.abc import Mapping

from corral.config.tables import Tables, by_worker
from corral.pool.files import ModelFiles
from corral.pool.instance import Instance, PoolContext
from corral.pool.model import ServedModel


def configured_models(
    context: PoolContext, before: Mapping[str, ServedModel], files: Mapping[str, ModelFiles]
) -> dict[str, ServedModel]:
    """The models of tables, then those of adapters. What `before` has is kept where it can be."""
    known = {model.settings.loading: model.instance for model in before.values()}
    tables = context.settings.models
    instances = {
        loading: instance_for(sharing, context, known.get(loading), files.get(loading))
        for loading, sharing in by_worker(tables).items()
    }
    models = {
        name: ServedModel(name, each, instances[each.loading]) for name, each in tables.items()
    }
    for table in tables.values():
        for name in table.adapter_names:
            models.setdefault(
                name, ServedModel(name, table, instances[table.loading], adapter=name)
            )
    for name, model in before.items():
        # A model that is unchanged keeps the adapter scales that the admin has set.
        if name in models and models[name].settings == model.settings:
            models[name] = model
    return models


def instance_for(
    tables: Tables, context: PoolContext, known: Instance | None, files: ModelFiles | None
) -> Instance:
    """The instance has the first table's name, and stays loaded for as long as any table asks."""
    (name, first), *_ = tables.items()
    usual = context.settings.keep_alive
    keep_alive = max(
        usual if each.keep_alive is None else each.keep_alive for each in tables.values()
    )
    pinned = any(each.is_pinned for each in tables.values())
    # An instance that comes with its files is made after the start, and cannot fail that.
    at_start = not (known or files) and any(each.load_on_startup for each in tables.values())
    lifetime = {"keep_alive": keep_alive, "pinned": pinned, "load_on_startup": at_start}
    settings = first.model_copy(update=lifetime)
    if not known:
        return Instance(name, settings, context, files)
    known.name, known.settings, known.context = name, settings, context
    known.leases.set_defaults(keep_alive, pinned=pinned)
    return known
