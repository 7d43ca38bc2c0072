"""Statistical functions of arrays, with no dependency on monitors, clocks or I/O."""
