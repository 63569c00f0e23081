# Everything is at its default: give --data.
