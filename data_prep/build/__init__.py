"""The offline builder: from a source's parts and their drop lists to shards and a manifest. Start at `source.py`."""
