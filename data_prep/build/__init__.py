"""The offline builder: from a source's parts and their drop lists to shards and a manifest. `source.py` leads."""
