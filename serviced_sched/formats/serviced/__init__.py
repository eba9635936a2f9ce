"""serviced's source trees and compiled templates."""
