"""The public calls. They check arguments, compile, and turn a failed report into an error."""
