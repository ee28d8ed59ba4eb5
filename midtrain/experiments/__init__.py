"""Decisions that are drawn from stored scores: verdicts, proposed mixes, SFT probes' results and guards."""
