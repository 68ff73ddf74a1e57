"""What people read: tables, plots, pages, and the warnings about a log."""
