"""The jointly kept ledger: blocks, contracts, the Merkle tree and the audit."""
