"""What every op shares: device facts, config selection, tuning tables and the compile cache."""
