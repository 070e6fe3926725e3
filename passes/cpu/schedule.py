SCHEDULE = "stepwell.schedule"
