"""One module for each thing that is measured: readings in, ledger entries out."""
