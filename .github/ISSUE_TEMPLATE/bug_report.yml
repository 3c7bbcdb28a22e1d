name: Bug report
description: A wrong result, an error, a crash, or a speed that is too low
body:
  - type: textarea
    id: problem
    attributes:
      label: What happened, and what did you expect?
      description: Add the whole error message, or for a slow call `engine.last_report`.
    validations:
      required: true
  - type: textarea
    id: program
    attributes:
      label: A short program or command that shows it
      render: python
  - type: textarea
    id: check
    attributes:
      label: The output of `caldgemm check`
      description: It takes about a minute, and lists your versions, devices and their rates.
      render: text
    validations:
      required: true
