"""One function a figure: (result, pen) -> a Drawing with its finding, or None if the result has nothing to show."""
