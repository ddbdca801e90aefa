# Fit a logistic mixed model by lme4. Prints the median seconds, then the estimates.
# Usage: Rscript glmer.R data.csv nodes optimizer repeats
suppressMessages(library(lme4))
options <- commandArgs(trailingOnly = TRUE)
data <- read.csv(options[1])
data$group <- factor(data$group)
control <- glmerControl(optimizer = options[3], calc.derivs = FALSE)
fit <- function(data) {
  glmer(cbind(y, n - y) ~ x1 + x2 + x3 + (1 | group), data, binomial, control,
        nAGQ = as.integer(options[2]))
}
invisible(suppressMessages(fit(droplevels(head(data, 200)))))  # loads and compiles R's own code
times <- numeric(as.integer(options[4]))
for (i in seq_along(times)) {
  start <- Sys.time()
  model <- fit(data)
  times[i] <- as.numeric(Sys.time() - start, units = "secs")
}
cat(sprintf("%.10g", c(median(times), fixef(model), log(getME(model, "theta")))), "\n")
