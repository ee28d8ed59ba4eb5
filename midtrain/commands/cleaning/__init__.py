"""`midtrain clean`: finding and deleting what nothing in a workdir needs any more."""
