"""Reads monitors' summaries and calibrations, from a loaded replica or as last published."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import cast

from calibrant.engine.report import queries
from calibrant.errors import NotFound
from calibrant.report import DeviceCalibration, Summary
from calibrant.runtime.memory import MemoryBudgetError
from calibrant.runtime.replica import build_calibration, build_error_result, build_summary
from calibrant.runtime.worker_pool import WorkerPool


async def read_summaries(
    pool: WorkerPool, names: Iterable[str], load_timeout: float | None
) -> list[Summary]:
    """Return the summaries of those `names` that exist, in order.

    A monitor that is not loaded and has no current published summary, as after a crash, must load
    first. Those that have not after `load_timeout` seconds are omitted.
    """
    summaries: dict[str, Summary | None] = dict.fromkeys(names)
    locked_names, unloaded_names = [], []

    async def read_summary(name: str) -> None:
        try:
            summaries[name] = await pool.read_replica(
                name, lambda replica: replica.read_view(build_summary), catch_up=False
            )
        except NotFound:
            pass
        except MemoryBudgetError as error:
            summaries[name] = build_error_result(name, queries.build_summary, str(error))

    for name in list(summaries):
        replica = pool.get_loaded_replica(name)
        if published := pool.get_published_summary(name):
            summaries[name] = cast(Summary | None, published.summary)
        elif replica is None:
            unloaded_names.append(name)
        elif replica.lock.locked():
            locked_names.append(name)
        else:
            await read_summary(name)
    # Each of these waits for one record, so waiting for them in turn would add up.
    await asyncio.gather(*map(read_summary, locked_names))
    with suppress(TimeoutError):
        async with asyncio.timeout(load_timeout):
            for name in unloaded_names:
                await read_summary(name)
    return [summary for summary in summaries.values() if summary]


async def read_calibration(pool: WorkerPool, name: str) -> DeviceCalibration:
    if (published := pool.get_published_summary(name)) and published.calibration:
        return cast(DeviceCalibration, published.calibration)
    return await pool.read_replica(name, lambda replica: replica.read_view(build_calibration))
