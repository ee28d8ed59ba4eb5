"""Reading input files of any format as a stream of documents."""
