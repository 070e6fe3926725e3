PARALLEL = "stepwell.parallel"
