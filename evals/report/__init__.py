"""The HTML report, one page that needs no network and runs no script, and the tables of scores."""
