"""This is the layout of UCI's Online Retail, a log of a shop's invoices.

It reads the publisher's workbook, or any other table with the same columns.
"""

from dataclasses import replace

from bst_jax.data.layouts import custom
from bst_jax.data.reading.sources import LogFiles
from bst_jax.settings import DataSettings


def files(data: DataSettings) -> LogFiles:
    """Returns the table in `data.path`, with a column `buyer` that serves as the user.

    A return has a negative quantity. It gets no buyer, and so is dropped.
    """
    log = custom.log(data)
    # The reader puts the file's columns in for the names in braces.
    buyer = "CASE WHEN try_cast({Quantity} AS DOUBLE) > 0 THEN {CustomerID} END"
    return replace(log, events=replace(log.events, derived={"buyer": buyer}))
