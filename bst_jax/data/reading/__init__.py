"""From files of any format to one checked relation of events."""
