"""UCI's Online Retail, as its workbook or as any other table with the same columns."""

from dataclasses import replace

from bst_jax.data.layouts import own
from bst_jax.data.reading.sources import LogFiles
from bst_jax.settings import DataSettings


def files(data: DataSettings) -> LogFiles:
    """A return has a negative quantity. It gets no buyer, and so is dropped."""
    log = own.log(data)
    buyer = "CASE WHEN try_cast({Quantity} AS DOUBLE) > 0 THEN {CustomerID} END"
    return replace(log, events=replace(log.events, derived={"buyer": buyer}))
