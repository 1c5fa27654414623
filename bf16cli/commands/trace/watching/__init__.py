"""Follows a whole run: its model calls, the code between them, its backward passes and updates.

Start at `watcher.py`, which `script/hooks.py` and `script/step_hooks.py` tell of each event.
All is *watched* for NaN and inf, which is cheap. What `spread.py` picks is *examined* in f32.

| Part of the run | Who watches it | Who examines it | How |
|---|---|---|---|
| A model call | `watcher.py` | `survey.py` | As `bf16cli.trace` does |
| A backward pass, with its loss | `backward.py` | `passes.py` | A replay of it is traced |
| Other code between calls | `between_calls.py` | `outside.py` | The same |
| An update or a running sum | `training.py` | `updates.py` | A sample is shadowed as it happens |
| A sum of gradients over passes | `backward.py` | `accumulation.py` | The same |
| A merge, or rounded master weights | `training.py` | `lost_changes.py` | The same |

A replay needs three files. `follower.py` sees the ops between model calls, `journal.py` notes them,
and `replay.py` makes a module of a part of the journal. `diagnosis.py`, `not_finite.py` and
`lost_zeros.py` find the line to blame in such a module.

No replay would show these, so they are checked as they happen:

- `overflows.py`: an overflow between a backward pass and its update
- `stored_overflows.py`: one in a buffer or a running total
- `stale_casts.py`: autocast's casts of weights that have changed since
- `departures.py`: any other reason why the script's own run differs from ours

`steps.py` counts the steps, and `own_skips.py` those that the script skips by itself. `stalls.py`
judges the updates. `measurements.py` keeps what was found, and `faults.py` picks the gravest.
`guard.py` notes what could not be examined.

`in_script.py` starts all this in a script's process, and `rerun.py` is what `verify` starts there.
"""
