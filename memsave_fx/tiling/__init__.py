"""Running a piece of a model a tile at a time, where its kernels show that rows are independent."""
