"""Tables for the terminal, and the content of the report. They only read."""
