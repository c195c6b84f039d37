# Adapters on the query and value projections only.
target_modules: [q_proj, v_proj]
