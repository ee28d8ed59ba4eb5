"""What all packages share: errors, atomic files, locks and worker processes."""
