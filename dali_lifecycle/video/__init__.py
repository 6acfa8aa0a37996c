"""`VideoSource`: from a folder or list of videos to planned, decoded batches."""
