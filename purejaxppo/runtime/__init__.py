"""What a run does outside its compiled program: files, logs, progress and pictures."""
