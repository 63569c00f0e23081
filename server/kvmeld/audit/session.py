"""Sets an audit up on the serving engine."""

import asyncio
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from kvmeld.audit.adapter_only import AdapterOnly
from kvmeld.audit.backend import Backend, Served
from kvmeld.audit.cases import dataset_names, make_datasets
from kvmeld.audit.conditions import Conditions
from kvmeld.audit.plan import AuditPlan
from kvmeld.audit.run import identity, make_report, run_rows
from kvmeld.audit.summary import Json
from kvmeld.events import RequestError
from kvmeld.methods.pair import Pair, load_pairs
from kvmeld.settings import Settings
from kvmeld.workers.build import engine_options, start_service
from kvmeld_adapters.cache import DiskCache
from kvmeld_adapters.data.row import Row
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.files import claim_folder
from kvmeld_adapters.messages import MessageStore
from kvmeld_adapters.meter import Meter

_MOST_EAGER_ROWS = 128  # compiling would take longer than it saves


class Workplace(NamedTuple):
    out: Path
    cache: DiskCache
    meter: Meter
    command: str  # for the report


def audit_served(
    settings: Settings,
    plan: AuditPlan,
    rows: list[list[Row]],
    place: Workplace,
) -> Json:
    options = engine_options(settings).offline()
    if sum(len(each[: plan.limit]) for each in rows) <= _MOST_EAGER_ROWS:
        options = replace(options, compile=False)
    (pair,) = load_pairs(settings.models, options.device, options.dtype, settings.trust_remote_code)
    adapter_only = None
    if pair.bridge:  # before the engine, which takes most of the memory that is left
        decoder = pair.receiver.load_hooked(options.device, options.dtype)
        adapter_only = AdapterOnly(pair.bridge.adapter, pair.receiver, decoder)
    with asyncio.Runner() as loop:
        service = loop.run(start_service(settings, options, [pair]))
        with closing(service.engine):
            served = Served(service, loop)
            return audit(pair, plan, rows, served, adapter_only, options.dtype, place)


def audit(
    pair: Pair,
    plan: AuditPlan,
    rows: list[list[Row]],
    backend: Backend,
    adapter_only: AdapterOnly | None,
    dtype: torch.dtype,
    place: Workplace,
) -> Json:
    names = dataset_names(plan.data)
    datasets = [
        dataset
        for each in zip(names, rows, strict=True)
        for dataset in make_datasets(*each, plan, pair, backend.context)
    ]
    store = MessageStore(lambda: backend.messages, pair.sharer, dtype, place.cache)
    with claim_folder(place.out, identity(pair, plan, datasets, str(dtype)), ("rows", "report.*")):
        try:
            results = run_rows(
                Conditions(pair, plan, backend, store, adapter_only),
                datasets,
                place.out,
                place.meter,
            )
        except RequestError as error:
            raise InputError(f"a row was refused: {error}") from error
    return make_report(pair, plan, datasets, results, place.command)
