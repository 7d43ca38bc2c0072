"""A monitor as a deterministic state machine: it does no I/O and reads no clock.

`monitor` passes each record once through the stages `join`, `calibrate`, `score`, `conformal`,
`detect` and `alert`, in that order. `commands` builds records, and `report` reads the state.
"""
