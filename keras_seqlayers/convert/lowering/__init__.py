"""From the graph's nodes to values: ops by the table, and conds and loops by their form."""
