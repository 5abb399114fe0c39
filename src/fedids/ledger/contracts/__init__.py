"""The contracts: pure functions that keepers run before they sign a block, and auditors run again."""
