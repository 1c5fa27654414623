"""Follows a whole run: its model calls, the code between them, its backward passes and updates.

Start at `watcher.py`, which `script/hooks.py` and `script/step_hooks.py` tell of each event.
All is *watched* for NaN and inf, which is cheap. What `spread.py` picks is *examined* in f32.

| Part of the run | Who examines it | How |
|---|---|---|
| A model call | `survey.py` | As `bf16cli.trace` does |
| A backward pass, with its loss and calls | `passes.py` | A replay of it is traced |
| Other code between calls | `outside.py` | The same |
| An update or a running sum | `updates.py`, `stalls.py` | A sample is shadowed as it happens |
| A sum of gradients over passes | `accumulation.py` | The same |
| A merge, or master weights that are rounded | `lost_changes.py` | The same |
| f16 ops between a pass and its update | `overflows.py` | Each result is checked |
| Autocast's casts of the weights | `stale_casts.py` | The script's autograd graph is read |

`training.py` has the flow for backward passes and steps. `follower.py` sees the ops between model
calls, `journal.py` notes them, and `replay.py` makes a module of a part of the journal.
`diagnosis.py` and `not_finite.py` find the line to blame in such a module. `measurements.py` keeps
what was found, and `faults.py` picks the gravest.

`in_script.py` starts all this in a script's process, and `rerun.py` is what `verify` starts there.
"""
