"""Where budgets are kept. Every store meets `contract.Store`; `opening` picks and stacks them."""
