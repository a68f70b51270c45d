"""Access to a model's optimization problem, for tests and benchmarks of the layers below the public interface."""


def build_problem(model, alpha, safeguards):
    return model.strategy.build_problem(model.spec, model.data, alpha, safeguards)
