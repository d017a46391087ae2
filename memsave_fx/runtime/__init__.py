"""What carries a plan out: the scope, the ledger, the tapes and the plan cache."""
