"""The ring: its ledger, batching rules and memory. The ledger and the rules do no I/O, and read no clock."""
