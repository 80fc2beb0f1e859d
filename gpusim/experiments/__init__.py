"""What each command does: settings in, a result out. Nothing here parses arguments or prints."""
